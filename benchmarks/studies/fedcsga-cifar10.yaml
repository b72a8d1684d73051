# FedCSGA (arXiv 2611.04667), Tables 3, 4 and 7, on CIFAR-10.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 10
reach: 0.5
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
  FedCSGA, sweep: {tasks.*.selector: {name: fedcsga, solver: sweep}}   # ours
  FedAvg, all strong:   # ours: what the strong training setting gives without any selection
    tasks.*.selector: random
    tasks.*.training: {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0.9}
settings:
  Dirichlet 0.3: {fleet.partition: {balanced_dirichlet: 0.3}}
  Dirichlet 0.6: {fleet.partition: {balanced_dirichlet: 0.6}}
  IID: {fleet.partition: iid}
