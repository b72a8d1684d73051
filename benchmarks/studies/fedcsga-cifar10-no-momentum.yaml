# Not in the paper, which does not say whether its SGD has momentum. The other studies take 0.9.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
reach: 0.5
set:
  tasks.*.training:
    - {epochs: 1, batch_size: 8, learning_rate: 0.001, momentum: 0}
    - {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0}
methods:
  FedAvg: random
  PowD: powd
  AFL: afl
  GreedyFL: greedyfl
  FedCSGA: fedcsga
