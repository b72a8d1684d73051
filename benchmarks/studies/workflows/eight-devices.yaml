# mixed-fleet.yaml's speeds and links on eight devices, few enough to run for real on two cores.
fleet:
  devices: 8
  partition: {dirichlet: 0.3}
  samples_per_second: [150, 600, 3000, 600, 150, 3000, 600, 3000]
  links: {uplink: 8Mbit, downlink: 32Mbit, spread: 1, delay: 30ms}
tasks:
  fashion:
    dataset: fashion
    model: lenet
    devices_per_round: 8
    target_accuracy: 0.80
    max_rounds: 400
