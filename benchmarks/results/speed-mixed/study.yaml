workflow: ../../studies/workflows/mixed-fleet.yaml
set:
  tasks.*.max_rounds: 150
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
    tasks.*.training: &id001
      learning_rate: 0.06
      epochs: 1
  FedAvg:
    tasks.*.selector: random
    tasks.*.codec: none
    tasks.*.training: &id002
      learning_rate: 0.06
      epochs: 1
  Oort:
    tasks.*.selector: oort
    tasks.*.codec: none
    tasks.*.training: &id003
      learning_rate: 0.06
      epochs: 1
  FedCSGA:
    tasks.*.selector: fedcsga
    tasks.*.codec: none
    tasks.*.training: &id004
      learning_rate: 0.015
      epochs: 4
  FedMIX:
    tasks.*.selector: fedmix
    tasks.*.codec: none
    tasks.*.training: &id005
      learning_rate: 0.06
      epochs: 4
  adaptive, no codec:
    tasks.*.selector: adaptive
    tasks.*.codec: none
    tasks.*.training: *id001
  FedAvg with the codec:
    tasks.*.selector: random
    tasks.*.codec: auto
    tasks.*.training: *id002
  Oort with the codec:
    tasks.*.selector: oort
    tasks.*.codec: auto
    tasks.*.training: *id003
  FedCSGA with the codec:
    tasks.*.selector: fedcsga
    tasks.*.codec: auto
    tasks.*.training: *id004
  FedMIX with the codec:
    tasks.*.selector: fedmix
    tasks.*.codec: auto
    tasks.*.training: *id005
seeds:
- 0
- 1
- 2
- 3
- 4
