# FedCSGA (arXiv 2611.04667), Tables 3 and 4, on Tiny-ImageNet. The paper's ResNet-18 needs a GPU,
# so every method has LeNet, images of half the size, and the other datasets' learning rates.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
set: {tasks.*.dataset: tiny-imagenet-32, tasks.*.max_rounds: 300}
methods:
  FedAvg: random
  FedProx:
    tasks.*.selector: random
    tasks.*.training:
      - {epochs: 1, batch_size: 8, learning_rate: 0.001, momentum: 0.9, proximal_mu: 0.1}
      - {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0.9, proximal_mu: 0.1}
  PowD: powd
  AFL: afl
  GreedyFed: greedyfed
  GreedyFL: greedyfl
  FedCSGA: fedcsga
settings:
  Dirichlet 0.3: {fleet.partition: {balanced_dirichlet: 0.3}}
  Dirichlet 0.6: {fleet.partition: {balanced_dirichlet: 0.6}}
  IID: {fleet.partition: iid}
