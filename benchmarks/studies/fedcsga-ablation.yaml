# FedCSGA (arXiv 2611.04667), Table 6: each half of the fitness alone.
# FedCSGA itself is in fedcsga-cifar10.yaml, at Dirichlet 0.6.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 10
set: {fleet.partition: {balanced_dirichlet: 0.6}}
methods:
  resources only: {tasks.*.selector: {name: fedcsga, decay: 0}}
  history only: least_chosen.py:LeastChosen
