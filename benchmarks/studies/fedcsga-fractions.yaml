# FedCSGA (arXiv 2611.04667), Figure 5: the fractions of parents and children.
# The dataset and the rounds are those of fedcsga-search.yaml.
# A fraction must be above 0, so 0.01 stands for the paper's 0.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
set: {tasks.*.max_rounds: 50}
methods:
  parents 0.5: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.5, child_fraction: 0.5}}
  parents 0.01: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.01, child_fraction: 1.0}}
  parents 0.1: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.1, child_fraction: 0.9}}
  parents 0.3: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.3, child_fraction: 0.7}}
  parents 0.7: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.7, child_fraction: 0.3}}
  parents 0.9: {tasks.*.selector: {name: fedcsga, parent_fraction: 0.9, child_fraction: 0.1}}
  parents 1.0: {tasks.*.selector: {name: fedcsga, parent_fraction: 1.0, child_fraction: 0.01}}
