# FedCSGA (arXiv 2611.04667) states no input scaling or augmentation, and names its partition only
# as Dirichlet. This runs FedAvg alone under several, to find those that give the paper's FedAvg.
# No other study has these seeds.
workflow: workflows/standardised-cifar10.yaml
seeds: [100, 101]
reach: 0.5
methods:
  0 to 1: &unit {tasks.*.selector: random, tasks.*.normalize: {mean: 0, std: 1}}
  0 to 1, augmented: {<<: *unit, tasks.*.augment: [shift, flip]}
  standardised: random
  standardised, augmented: {tasks.*.selector: random, tasks.*.augment: [shift, flip]}
settings:
  CIFAR-10, Dirichlet 0.3: {}
  Fashion-MNIST, Dirichlet 0.3: &fashion {tasks.*.dataset: fashion, tasks.*.max_rounds: 300}
  CIFAR-10, IID: {fleet.partition: iid}
  CIFAR-100, Dirichlet 0.3: {tasks.*.dataset: cifar100}
  # The authors' framework, FedEasy, partitions like this.
  CIFAR-10, balanced Dirichlet 0.3: &balanced {fleet.partition: {balanced_dirichlet: 0.3}}
  Fashion-MNIST, balanced Dirichlet 0.3: {<<: [*balanced, *fashion]}
  CIFAR-100, balanced Dirichlet 0.3: {<<: *balanced, tasks.*.dataset: cifar100}
