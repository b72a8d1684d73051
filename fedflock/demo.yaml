# The workflow of `fedflock demo`: a diamond of four tasks, on data that ships with scikit-learn.
seed: 0
scheduler: ppo
clusters: 2
clustering: representative   # with three devices a cluster, each needs a bit of every class
fleet:
  devices: 6
  partition: {dirichlet: 3}
  samples_per_second: [300, 600, 1500]
  links: [wifi, lte, wifi, lte, wifi, 3g]
tasks:
  digits:
    dataset: digits
    model: mlp
    selector: fedmix
    devices_per_round: 3
    target_accuracy: 0.90
    training: {epochs: 1, batch_size: 16, learning_rate: 0.03}
  wine:
    after: [digits]
    dataset: wine
    model: mlp
    selector: fedcsga
    devices_per_round: 2
    target_accuracy: 0.85
    training: {epochs: 4, batch_size: 8, learning_rate: 0.004}
  breast-cancer:
    after: [digits]
    dataset: breast-cancer
    model: mlp
    selector: fedcsga
    devices_per_round: 2
    target_accuracy: 0.90
    training: {epochs: 2, batch_size: 16, learning_rate: 0.005}
  iris:
    after: [wine, breast-cancer]
    dataset: iris
    model: mlp
    selector: fedmix
    devices_per_round: 3
    target_accuracy: 0.85
    training: {epochs: 4, batch_size: 8, learning_rate: 0.015}
