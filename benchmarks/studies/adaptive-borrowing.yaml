# What lending idle clusters to running tasks is worth.
workflow: workflows/acoda.yaml
seeds: [0, 1]
set: {tasks.*.codec: auto, simulation.accounting: full}
methods:
  adaptive: adaptive
  no borrowing: {tasks.*.selector: {name: adaptive, borrow: false}}
