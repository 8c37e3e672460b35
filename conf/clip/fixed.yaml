# One norm for the whole update.
name: fixed
norm: 0.2
