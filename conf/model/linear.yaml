# Logistic or linear regression, starting from zero.
name: linear
