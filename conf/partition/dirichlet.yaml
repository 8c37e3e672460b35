# Label skew: each class is split over the clients in Dirichlet shares, so sizes are uneven too.
name: dirichlet
alpha: 0.5  # smaller is more skewed
