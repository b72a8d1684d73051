# FedCSGA (arXiv 2611.04667), Figure 4: population and generations.
# The paper names neither the dataset nor the rounds. Its best cell, 48%, is about what its FedCSGA
# has on CIFAR-10 at Dirichlet 0.3 after 50 rounds, so this takes those.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 10
set: {tasks.*.max_rounds: 50}
methods:
  population 30: {tasks.*.selector.population: 30}
  population 20: {tasks.*.selector.population: 20}
  population 10: {tasks.*.selector.population: 10}
  population 5: {tasks.*.selector.population: 5}
settings:
  30 generations: {tasks.*.selector.generations: 30}
  20 generations: {tasks.*.selector.generations: 20}
  10 generations: {tasks.*.selector.generations: 10}
  5 generations: {tasks.*.selector.generations: 5}
