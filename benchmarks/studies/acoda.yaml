# A-CoDa (arXiv 2609.33544), Figures 3 to 5. Random and Oort are our additions.
workflow: workflows/acoda.yaml
seeds: 6
methods:
  A-CoDa: fedmix
  CoDa-FL: coda
  Intra-FL: intra
  Inter-FL: inter
  PSI-PFL: psi
  TDCFL-like: tdcfl-like
  Random: random
  Oort: oort
