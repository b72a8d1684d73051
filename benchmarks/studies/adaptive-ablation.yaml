# What each part of the adaptive method is worth, on a fleet that it was developed on.
workflow: workflows/mixed-fleet.yaml
seeds: [0, 1, 2, 3]
set: {tasks.*.codec: auto}
methods:
  adaptive: adaptive
  momentum without whitening: {tasks.*.server_optimizer: {name: fedavg, momentum: 0.5}}
  no overlap: {tasks.*.selector: {name: adaptive, overlap: false}}
  rate 0.03: {tasks.*.training.learning_rate: 0.03}
  fastest 30%:
    tasks.*.selector: {name: "../../suite/rivals.py:Fastest", samples: 300, momentum: 0.5}
    tasks.*.work_plan: {name: equal, samples: 300}
    tasks.*.training.learning_rate: 0.06
  fastest 30%, with our server step:
    tasks.*.selector: {name: "../../suite/rivals.py:Fastest", samples: 300}
    tasks.*.work_plan: {name: equal, samples: 300}
    tasks.*.training: {learning_rate: 0.08, max_gradient_norm: 2}
    tasks.*.server_optimizer: {name: whitened, learning_rate: 1.5}
