# @package _global_
# User-level DP against the server. Clients share the noise, under secure aggregation.
defaults:
  - _budget@privacy
  - _self_
  - override /noise: skellam
  - override /sampler: min_separation
privacy:
  name: distributed
