# Ours: fedcsga-tiny-imagenet.yaml with a wider network, which was chosen by its cost before any run.
# It tests two causes of FedCSGA's missing lead there: the network's size, and the learning rates.
workflow: workflows/fedcsga-cifar10.yaml
seeds: 3
set:
  tasks.*.dataset: tiny-imagenet-32
  tasks.*.model: wide_cnn.py:build
  tasks.*.max_rounds: 300
methods:
  FedAvg: random
  FedCSGA: fedcsga
  FedAvg, a tenth of the rates: &slow   # the paper gives its ResNet-18 a hundredth
    tasks.*.selector: random
    tasks.*.training:
      - {epochs: 1, batch_size: 8, learning_rate: 0.0001, momentum: 0.9}
      - {epochs: 3, batch_size: 32, learning_rate: 0.001, momentum: 0.9}
  FedCSGA, a tenth of the rates: {<<: *slow, tasks.*.selector: fedcsga}
