# Integer noise for privacy=distributed.
name: discrete_gaussian
