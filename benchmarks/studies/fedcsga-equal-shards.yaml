# Ours. Without FedCSGA's history term, selection favours the largest shards, which also train for
# the most steps. Shards of equal size remove that effect. The rest is as in fedcsga-ablation.yaml.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 6
set: {fleet.partition: {equal_dirichlet: 0.6}}
methods:
  FedCSGA: fedcsga
  resources only: {tasks.*.selector: {name: fedcsga, decay: 0}}
  GreedyFL: greedyfl
  AFL: afl   # it also favours large shards
