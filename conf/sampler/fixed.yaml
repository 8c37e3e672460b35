# Exactly `cohort` clients, drawn uniformly. Under central DP it needs far more noise than poisson.
name: fixed
