# The FedCSGA paper's setup on CIFAR-10, in the setting that fedcsga-calibration.yaml found.
fleet:
  devices: 100
  partition: {balanced_dirichlet: 0.3}
  samples_per_second: 20000
simulation:
  step_overhead: 9
tasks:
  images:
    dataset: cifar10
    model: lenet
    augment: [shift, flip]
    selector: fedcsga
    devices_per_round: 10
    max_rounds: 200
    test_rounds: 10
    training:
      - {epochs: 1, batch_size: 8, learning_rate: 0.001, momentum: 0.9}
      - {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0.9}
