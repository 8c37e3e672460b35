# Non-IID classification, made on demand: any number of clients at no cost in memory.
name: synthetic
features: 32  # of an example
classes: 10  # in the task
examples_per_client: 20  # the same for every client
separation: 3.0  # distance of each class centre from the origin; the noise has std 1
label_skew: 1.0  # std of a client's log-preference for each class; 0 is IID
feature_skew: 0.3  # std of the offset that a client adds to its features
test_examples: 2000  # each from a client that never trains
seed: 0  # picks the task, whatever the run's seed
client_id: 0  # on a device: which client's examples it holds
