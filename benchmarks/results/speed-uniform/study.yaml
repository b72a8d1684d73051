workflow: ../../studies/workflows/mixed-fleet.yaml
set:
  tasks.*.max_rounds: 150
  fleet.samples_per_second: 3000
  fleet.links:
    uplink: 1Gbit
    downlink: 1Gbit
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
    tasks.*.training:
      learning_rate: 0.06
      epochs: 1
  FedAvg:
    tasks.*.selector: random
    tasks.*.codec: none
    tasks.*.training:
      learning_rate: 0.06
      epochs: 2
seeds:
- 0
- 1
- 2
- 3
- 4
