# A small transformer for text: causal for next tokens, averaged for one label a text.
name: transformer
width: 48  # numbers for each token; a multiple of heads
depth: 2  # blocks
heads: 4  # attention heads
