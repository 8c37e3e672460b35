# A NumPy archive of x, y and user, or of splits such as x_train and x_test, or train_images and test_images.
name: npz
path: null  # the .npz file
test_path: null  # a separate test set, in the same form
test_split: auto  # the archive's own split to score on, such as val; auto is test, or else val; null takes none
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of the examples, whoever holds them
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
features: x  # the array of inputs
label: y  # the array of classes, targets or masks; or several, such as [event,time]
user: null  # the array of user ids; null takes one named user, user_id, client or the like
task: auto  # classification, regression, multi_label, survival, segmentation or reconstruction; auto asks where in doubt
classes: []  # the public classes, the labels' names, or the masks' values that are scored; empty infers them
shape: null  # of one example; null keeps it, and puts the channels of uint8 images first
mean: null  # public constants for (x - mean) / std; null infers them
std: null  # set it with mean
