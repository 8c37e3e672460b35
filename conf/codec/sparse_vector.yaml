# @package _global_
# The server releases only large coordinates of the sum, chosen by the sparse vector technique.
defaults:
  - override /sampler: min_separation
codec:
  name: sparse_vector
  keep: 0.1  # the largest share of coordinates released
  share: 0.3  # of the budget, in zCDP, that pays for choosing them
  peak: 3.0  # limits each coordinate of a clipped update, in multiples of clip norm / √weights
  threshold: 0.5  # on a coordinate of the mean update, in the same unit
