# Everything in this process, without Ray.
name: inprocess
workers: null  # threads; null is one for a model under 10,000 weights, and otherwise PyTorch's default
