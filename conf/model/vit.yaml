# A small vision transformer.
name: vit
patch: null  # pixels a side; null: a quarter of the image's shorter side
width: 48  # numbers for each patch; a multiple of heads
depth: 2  # blocks
heads: 4  # attention heads
