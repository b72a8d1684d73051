# FedCSGA (arXiv 2611.04667), Tables 5 and 7: more devices a round. 10 is in fedcsga-cifar10.yaml.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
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
settings:
  15 a round: {tasks.*.devices_per_round: 15}
  20 a round: {tasks.*.devices_per_round: 20}
  30 a round: {tasks.*.devices_per_round: 30}
