# Dense layers on flattened features.
name: mlp
width: 128  # units in a hidden layer
depth: 1  # hidden layers
activation: tanh  # or relu
