# A clip and a noise for each coordinate, scaled by the size of its released updates.
name: adadp
power: 0.5  # the scale is the root mean square to this power; 0 is codec=none
decay: 0.9  # of the running mean square
