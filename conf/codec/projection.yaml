# A fresh random projection of the update in each round.
name: projection
keep: 0.1  # numbers sent, as a share of the weights
