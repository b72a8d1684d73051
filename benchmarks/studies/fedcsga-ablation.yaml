# FedCSGA (arXiv 2611.04667), Table 6: each half of the fitness alone.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
set: {fleet.partition: {dirichlet: 0.6}}
methods:
  FedCSGA: fedcsga
  resources only: {tasks.*.selector: {name: fedcsga, decay: 0}}
  history only: least_chosen.py:LeastChosen
