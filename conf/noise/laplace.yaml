# @package _global_
# Pure ε-DP, central or local. The noise multiplier is the Laplace scale over the L1 clip norm.
defaults:
  - override /clip: fixed
noise:
  name: laplace
clip:
  norm: 4.0  # in L1
