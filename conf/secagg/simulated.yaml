# The integers, modular sum and abort rule of secure aggregation, without the cryptography.
defaults:
  - _tolerances
  - _self_
name: simulated
