# The data's own users where it has any; otherwise a Dirichlet partition.
name: auto
alpha: 0.5  # label skew where there are no users: smaller is more skewed
