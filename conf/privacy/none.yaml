# @package _global_
# Plain federated learning, as a baseline. The budget's keys are ignored.
defaults:
  - _budget@privacy
  - _self_
  - override /clip: none
  - override /secagg: none
privacy:
  name: none
