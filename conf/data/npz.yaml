# A NumPy archive of x, y and user, or of x_train, x_test and so on.
name: npz
path: null  # the .npz file
test_path: null  # a separate test set, in the same form
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of the examples, whoever holds them
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
features: x  # the array of inputs
label: y  # the array of classes or targets
user: null  # the array of user ids; null takes one named user, user_id, client or the like
task: auto  # classification or regression; auto is regression where labels have fractions
shape: null  # of one example; null keeps it, and puts the channels of uint8 images first
mean: null  # public constants for (x - mean) / std; null infers them
std: null  # set it with mean
