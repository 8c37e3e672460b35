bits: null  # of the modulus; null is 16 for privacy=distributed and otherwise 32, doubled where that is too few
dropout: null  # the share of a cohort that may drop out; null is 0.1, or enough to cover faults.dropout
collusion: 0.05  # the share of a cohort that may collude with the server
max_norm: 64.0  # bounds the updates where nothing else clips them, since integers need a range
