lr: null  # null picks one that suits the optimiser and the noise
schedule: constant  # linear or cosine decay
warmup: 0  # rounds over which the learning rate rises
average: 0.9  # decay of the running average of the models, which is the result; 0 is the last model
weight_decay: 0.0  # each step also shrinks the weights by lr times this
