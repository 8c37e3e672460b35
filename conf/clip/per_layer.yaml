# A norm for each trainable tensor.
name: per_layer
norm: 0.2  # of the whole update: the root of the sum of the tensors' squared norms
shares: null  # the tensors' relative norms, such as [3,1]; null grows with the fourth root of their size
