workflow: ../../../studies/workflows/mixed-fleet.yaml
set:
  tasks.*.max_rounds: 150
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
  FedAvg:
    tasks.*.selector: random
    tasks.*.codec: none
  Oort:
    tasks.*.selector: oort
    tasks.*.codec: none
  FedCSGA:
    tasks.*.selector: fedcsga
    tasks.*.codec: none
  FedMIX:
    tasks.*.selector: fedmix
    tasks.*.codec: none
settings:
  rate 0.015, epochs 1:
    tasks.*.training:
      learning_rate: 0.015
      epochs: 1
  rate 0.015, epochs 2:
    tasks.*.training:
      learning_rate: 0.015
      epochs: 2
  rate 0.015, epochs 4:
    tasks.*.training:
      learning_rate: 0.015
      epochs: 4
  rate 0.03, epochs 1:
    tasks.*.training:
      learning_rate: 0.03
      epochs: 1
  rate 0.03, epochs 2:
    tasks.*.training:
      learning_rate: 0.03
      epochs: 2
  rate 0.03, epochs 4:
    tasks.*.training:
      learning_rate: 0.03
      epochs: 4
  rate 0.06, epochs 1:
    tasks.*.training:
      learning_rate: 0.06
      epochs: 1
  rate 0.06, epochs 2:
    tasks.*.training:
      learning_rate: 0.06
      epochs: 2
  rate 0.06, epochs 4:
    tasks.*.training:
      learning_rate: 0.06
      epochs: 4
  rate 0.09, epochs 1:
    tasks.*.training:
      learning_rate: 0.09
      epochs: 1
  rate 0.09, epochs 2:
    tasks.*.training:
      learning_rate: 0.09
      epochs: 2
  rate 0.09, epochs 4:
    tasks.*.training:
      learning_rate: 0.09
      epochs: 4
seeds:
- 100
- 101
