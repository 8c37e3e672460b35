# @package _global_
# The server releases only large coordinates of the sum, chosen by the exponential mechanism.
defaults:
  - override /sampler: min_separation
codec:
  name: top_k
  keep: 0.1  # the share of coordinates released
  share: 0.3  # of the budget, in zCDP, that pays for choosing them
  peak: 3.0  # limits each coordinate of a clipped update, in multiples of clip norm / √weights
