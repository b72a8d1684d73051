# FedCSGA's lead on CIFAR-10 with pixels from 0 to 1 and a plain Dirichlet partition.
workflow: workflows/standardised-cifar10.yaml
seeds: 3
reach: 0.5
set: {tasks.*.normalize: {mean: 0, std: 1}, tasks.*.augment: [shift, flip]}
methods:
  FedAvg: random
  GreedyFL: greedyfl
  FedCSGA: fedcsga
  FedAvg, all strong:   # ours: what the strong training setting gives without any selection
    tasks.*.selector: random
    tasks.*.training: {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0.9}
settings:
  Dirichlet 0.3: {}
