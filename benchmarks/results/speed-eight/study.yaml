workflow: ../../studies/workflows/eight-devices.yaml
set:
  tasks.*.max_rounds: 150
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
    tasks.*.training:
      learning_rate: 0.03
      epochs: 1
  FedAvg:
    tasks.*.selector: random
    tasks.*.codec: none
    tasks.*.training:
      learning_rate: 0.03
      epochs: 1
seeds:
- 0
- 1
- 2
- 3
- 4
