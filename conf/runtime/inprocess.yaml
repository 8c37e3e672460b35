# Everything in this process, without Ray.
name: inprocess
workers: null  # threads; null leaves it to PyTorch
