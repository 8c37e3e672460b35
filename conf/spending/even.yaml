# The same noise in every round.
name: even
