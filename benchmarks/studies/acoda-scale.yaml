# A-CoDa (arXiv 2609.33544), Figure 6. 100 devices are in acoda.yaml.
# The cohort grows with the fleet: half a cluster, and three recruits.
workflow: workflows/acoda.yaml
seeds: 6
set: {tasks.*.max_rounds: 500}   # smaller shards take fewer steps a round
methods:
  A-CoDa: fedmix
  CoDa-FL: coda
  Intra-FL: intra
  Inter-FL: inter
  PSI-PFL: psi
  TDCFL-like: tdcfl-like
settings:
  50 devices: {fleet.devices: 50, tasks.*.devices_per_round: 10}
  200 devices: {fleet.devices: 200, tasks.*.devices_per_round: 28}
  300 devices: {fleet.devices: 300, tasks.*.devices_per_round: 41}
  500 devices: {fleet.devices: 500, tasks.*.devices_per_round: 66}
