# @package _global_
# Correlated noise on even turns. It needs no secret sample, so what is simulated can be deployed as it is.
defaults:
  - override /noise: blt
  - _self_
