# Real secure aggregation: pairwise masks with threshold recovery.
defaults:
  - _tolerances
  - _self_
name: protocol
