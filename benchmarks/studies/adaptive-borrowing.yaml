# What lending idle clusters to running tasks is worth.
workflow: workflows/acoda.yaml
seeds: [100, 101]
set: {tasks.*.codec: auto, tasks.*.training.learning_rate: 0.06, simulation.accounting: full}
methods:
  adaptive: adaptive
  no borrowing: {tasks.*.selector: {name: adaptive, borrow: false}}
