# A plain sum of floats.
name: none
