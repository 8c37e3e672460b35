# @package _global_
# Record-level DP against the server: DP-SGD on each client. Here `clip.norm` bounds an example's gradient.
defaults:
  - _budget@privacy
  - _self_
  - override /clip: fixed
  - override /sampler: min_separation
privacy:
  name: local_dpsgd
clip:
  norm: 1.0
