workflow: ../../studies/workflows/acoda.yaml
set:
  tasks.*.max_rounds: 150
  simulation.accounting: full
methods:
  adaptive:
    tasks.*.selector: adaptive
    tasks.*.codec: auto
    tasks.*.training:
      learning_rate: 0.06
      epochs: 2
  A-CoDa:
    tasks.*.selector: fedmix
    tasks.*.codec: none
    tasks.*.training:
      learning_rate: 0.06
      epochs: 1
seeds:
- 0
- 1
- 2
- 3
- 4
