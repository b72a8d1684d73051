# Not in the paper. Every device has the stronger of its two training settings, so a selector can
# gain nothing by preferring the devices that drew it.
workflow: ../../examples/fedcsga.yaml
seeds: 3
set:
  tasks.*.training: {epochs: 3, batch_size: 32, learning_rate: 0.01, momentum: 0.9}
methods:
  FedAvg: random
  FedCSGA: fedcsga
