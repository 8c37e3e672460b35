# An LSTM over characters or words, or over a time series of steps × channels.
name: lstm
embedding: 16  # numbers for each token
width: 64  # size of the state
depth: 1  # stacked layers
