# What each part of the adaptive method is worth, on a fleet like one that it was developed on.
workflow: workflows/mixed-fleet.yaml
seeds: [0, 1, 2, 3]
set: {tasks.*.codec: auto}
methods:
  adaptive: adaptive
  no whitening: {tasks.*.server_optimizer: {name: whitened, learning_rate: 1.5, whitening: 0}}
  no momentum: {tasks.*.selector: {name: adaptive, momentum: 0}}
  no overlap: {tasks.*.selector: {name: adaptive, overlap: false}}
  no balance: {tasks.*.selector: {name: adaptive, balance: false}}
  rate 0.03: {tasks.*.training.learning_rate: 0.03}
  equal steps: {tasks.*.work_plan: {name: equal, samples: 256}, tasks.*.training.learning_rate: 0.08}
