workflow: ../../../studies/workflows/eight-devices.yaml
set:
  tasks.*.max_rounds: 150
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
  FedAvg:
    tasks.*.selector: random
    tasks.*.codec: none
settings:
  rate 0.0075, epochs 1:
    tasks.*.training:
      learning_rate: 0.0075
      epochs: 1
  rate 0.0075, epochs 2:
    tasks.*.training:
      learning_rate: 0.0075
      epochs: 2
  rate 0.015, epochs 1:
    tasks.*.training:
      learning_rate: 0.015
      epochs: 1
  rate 0.015, epochs 2:
    tasks.*.training:
      learning_rate: 0.015
      epochs: 2
  rate 0.03, epochs 1:
    tasks.*.training:
      learning_rate: 0.03
      epochs: 1
  rate 0.03, epochs 2:
    tasks.*.training:
      learning_rate: 0.03
      epochs: 2
  rate 0.06, epochs 1:
    tasks.*.training:
      learning_rate: 0.06
      epochs: 1
  rate 0.06, epochs 2:
    tasks.*.training:
      learning_rate: 0.06
      epochs: 2
seeds:
- 100
- 101
