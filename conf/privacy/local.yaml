# @package _global_
# User-level DP against the server. Each client adds all the noise itself.
defaults:
  - _budget@privacy
  - _self_
  - override /clip: fixed
  - override /sampler: min_separation
privacy:
  name: local
