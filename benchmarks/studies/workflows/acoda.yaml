# The workflow of the A-CoDa paper (arXiv 2609.33544, Section VI and Table I).
# The paper gives no models, partition, clusters, cohorts or training settings. These are ours,
# and the same for every method. They were tried on seed 100 with `random`, to see that the
# targets are reached cheaply.
scheduler: ppo
layers: true
clusters: 4
fleet:
  devices: 100
  partition: {dirichlet: 0.3}
  links: shannon
simulation: {compute: paper, accounting: paper}
tasks:
  mnist:
    <<: &shared
      model: mlp
      selector: fedmix
      devices_per_round: 16   # half a cluster, and FedMIX's three recruits
      max_rounds: 200
      training: {epochs: 1, batch_size: 32, learning_rate: 0.01, momentum: 0.9}
    dataset: mnist
    target_accuracy: 0.82
  har:
    <<: *shared
    after: [mnist]
    dataset: har
    model: cnn1d
    target_accuracy: 0.85
    training: {epochs: 1, batch_size: 32, learning_rate: 0.03, momentum: 0.9}
  fashion:
    <<: *shared
    after: [mnist]
    dataset: fashion
    target_accuracy: 0.72
  pneumonia:
    <<: *shared
    after: [har, fashion]
    dataset: pneumonia
    target_accuracy: 0.80
