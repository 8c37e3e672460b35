# A fresh random share of the weights is updated in each round.
name: freezing
keep: 0.1  # that share
