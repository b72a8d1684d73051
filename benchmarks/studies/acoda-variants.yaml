# Not in the paper: A-CoDa with one of its parts, or one of our readings of it, changed.
workflow: workflows/acoda.yaml
seeds: 6
methods:
  A-CoDa: {}
  representative clusters: {clustering: representative}
  latency weight 2: {tasks.*.selector.latency_weight: 2}
  reported losses: {tasks.*.selector.probe: reported}
  HEFT: {scheduler: heft}
  full accounting: {simulation.accounting: full}
  LeNet: {tasks.mnist.model: lenet, tasks.fashion.model: lenet, tasks.pneumonia.model: lenet}
