# What each part of the adaptive selector is worth, on the seeds that it was developed on.
workflow: workflows/mixed-fleet.yaml
seeds: [100, 101, 102, 103]
set: {tasks.*.codec: auto, tasks.*.training.learning_rate: 0.06}
methods:
  adaptive: adaptive
  whole epochs: adaptive_variants.py:WholeEpochs
  no overlap: {tasks.*.selector: {name: adaptive, overlap: false}}
  no momentum: {tasks.*.selector: {name: adaptive, momentum: 0}}
  no balance: {tasks.*.selector: {name: adaptive, balance: false}}
  no merits: adaptive_variants.py:NoMerits
  plain weights: adaptive_variants.py:PlainWeights
  over-selection: adaptive_variants.py:Overselecting
