# Noise that falls once the released updates drown in it, under a Rényi filter.
name: adaptive
start: 1.5  # the first round's noise, over that of even spending
floor: 0.5  # the least noise, likewise
