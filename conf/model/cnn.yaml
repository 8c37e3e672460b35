# Two convolutions and two dense layers, for images, or for time series of steps × channels.
name: cnn
channels: 16  # of the first convolution; the second has twice as many
width: 32  # units in the hidden dense layer
activation: tanh  # or relu
