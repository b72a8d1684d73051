# The workflow of the A-CoDa paper (arXiv 2609.33544) on twelve devices:
#   fedflock run examples/acoda.yaml
# The tasks and targets are the paper's. It gives no models, partition or training settings.
seed: 0
scheduler: ppo
clusters: 2
fleet:
  devices: 12
  partition: {dirichlet: 0.3}
  samples_per_second: [1500, 3000, 6000]
tasks:
  mnist:
    dataset: mnist
    model: lenet
    selector: fedmix
    devices_per_round: 6
    target_accuracy: 0.82
  har:
    after: [mnist]
    dataset: har
    model: cnn1d
    # Half a cluster of six often lacks a class, so the two small tasks take more of it.
    selector: {name: fedmix, ratio: 0.8}
    devices_per_round: 6
    target_accuracy: 0.85
    training: {learning_rate: 0.01}
  fashion:
    after: [mnist]
    dataset: fashion
    model: lenet
    selector: fedmix
    devices_per_round: 6
    target_accuracy: 0.72
  pneumonia:
    after: [har, fashion]
    dataset: pneumonia
    model: lenet
    selector: {name: fedmix, ratio: 0.8}
    devices_per_round: 6
    target_accuracy: 0.80
    # Many devices hold only one of the two classes, and momentum drives their models apart.
    training: {learning_rate: 0.05, momentum: 0}
