# 100 devices of three speeds, with uplinks log-normal about 8 Mbit/s and downlinks four times that.
fleet:
  devices: 100
  partition: {dirichlet: 0.3}
  samples_per_second: [150, 150, 150, 600, 600, 600, 600, 3000, 3000, 3000]
  links: {uplink: 8Mbit, downlink: 32Mbit, spread: 1}
tasks:
  fashion:
    dataset: fashion
    model: lenet
    devices_per_round: 10
    target_accuracy: 0.80
    max_rounds: 400
