# A-CoDa (arXiv 2609.33544), Figure 6. 100 devices are in acoda.yaml.
# Cohorts grow with the fleet. Batches shrink with the shards, so that a round keeps its number of
# steps (Eq. 14) while its time follows the shard's size (Eq. 29).
workflow: workflows/acoda.yaml
seeds: 6
methods:
  A-CoDa: fedmix
  CoDa-FL: coda
  Intra-FL: intra
  Inter-FL: inter
  PSI-PFL: psi
  TDCFL-like: tdcfl-like
  A-CoDa, 50 MHz: {fleet.links: {rate: {bandwidth_mhz: 50}}}   # ours: uploads take a tenth
settings:
  50 devices:
    fleet.devices: 50
    tasks.*.devices_per_round: 38
    tasks.mnist.devices_per_round: 25
    tasks.mnist.training.batch_size: 110
    tasks.har.training.batch_size: 44
    tasks.fashion.training.batch_size: 110
    tasks.pneumonia.training.batch_size: 32
  200 devices:
    fleet.devices: 200
    tasks.*.devices_per_round: 150
    tasks.mnist.devices_per_round: 100
    tasks.mnist.training.batch_size: 28
    tasks.har.training.batch_size: 11
    tasks.fashion.training.batch_size: 28
    tasks.pneumonia.training.batch_size: 8
  300 devices:
    fleet.devices: 300
    tasks.*.devices_per_round: 225
    tasks.mnist.devices_per_round: 150
    tasks.mnist.training.batch_size: 19
    tasks.har.training.batch_size: 8
    tasks.fashion.training.batch_size: 19
    tasks.pneumonia.training.batch_size: 5
  500 devices:
    fleet.devices: 500
    tasks.*.devices_per_round: 375
    tasks.mnist.devices_per_round: 250
    tasks.mnist.training.batch_size: 11
    tasks.har.training.batch_size: 5
    tasks.fashion.training.batch_size: 11
    tasks.pneumonia.training.batch_size: 3
