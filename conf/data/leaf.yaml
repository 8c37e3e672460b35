# The JSON format of the LEAF benchmark.
name: leaf
path: null  # a .json file, a folder of them, or a folder that holds train/ and test/
test_path: null  # a separate test set, in the same form
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of the examples, whoever holds them
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
task: auto  # classification, regression, next_token, multi_label, survival, segmentation or reconstruction
shape: null  # of one example; null reads 784 numbers as [1, 28, 28]
mean: null  # public constants for (x - mean) / std; null infers them
std: null  # set it with mean
tokens: auto  # character or word; auto is characters for next_token, and otherwise words, or characters in scripts with no spaces
length: 64  # tokens in an example
vocabulary_size: 2000  # the commonest tokens to keep
