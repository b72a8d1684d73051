# Tunes `python -m benchmarks.flower flower --samples N`: FedAvg with less than an epoch a round.
workflow: workflows/eight-devices.yaml
set: {tasks.*.codec: none, tasks.*.max_rounds: 200}
methods:
  250 samples: {tasks.*.selector: {name: "part_epoch.py:PartEpoch", samples: 250}}
  500 samples: {tasks.*.selector: {name: "part_epoch.py:PartEpoch", samples: 500}}
  1000 samples: {tasks.*.selector: {name: "part_epoch.py:PartEpoch", samples: 1000}}
  2000 samples: {tasks.*.selector: {name: "part_epoch.py:PartEpoch", samples: 2000}}
settings:
  rate 0.015: {tasks.*.training.learning_rate: 0.015}
  rate 0.03: {tasks.*.training.learning_rate: 0.03}
  rate 0.06: {tasks.*.training.learning_rate: 0.06}
  rate 0.09: {tasks.*.training.learning_rate: 0.09}
seeds: [100, 101]
