# FedCSGA (arXiv 2611.04667), Tables 3 and 4, on Tiny-ImageNet. It needs GPUs.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
set:
  tasks.*.dataset: tiny-imagenet
  tasks.*.model: resnet18
  tasks.*.max_rounds: 300
  tasks.*.training:
    - {epochs: 1, batch_size: 8, learning_rate: 0.00001, momentum: 0.9}
    - {epochs: 3, batch_size: 32, learning_rate: 0.0001, momentum: 0.9}
methods:
  FedAvg: random
  FedProx:
    tasks.*.selector: random
    tasks.*.training:
      - {epochs: 1, batch_size: 8, learning_rate: 0.00001, momentum: 0.9, proximal_mu: 0.1}
      - {epochs: 3, batch_size: 32, learning_rate: 0.0001, momentum: 0.9, proximal_mu: 0.1}
  PowD: powd
  AFL: afl
  GreedyFed: greedyfed
  GreedyFL: greedyfl
  FedCSGA: fedcsga
settings:
  Dirichlet 0.3: {fleet.partition: {dirichlet: 0.3}}
  Dirichlet 0.6: {fleet.partition: {dirichlet: 0.6}}
  IID: {fleet.partition: iid}
