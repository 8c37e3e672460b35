# A Hugging Face data set, with the partitioners of Flower Datasets. It needs the hub extra.
name: hub
path: null  # local Parquet files or a save_to_disk folder, in place of dataset
test_path: null  # a separate test set, in the same form
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of the examples, whoever holds them
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
dataset: null  # a name to download, such as ylecun/mnist, uoft-cs/cifar10 or flwrlabs/femnist
subset: null  # the data set's configuration, where it has several
split: train  # the clients' split
test_split: test  # the split to score on, where there is one
features: null  # the column of inputs; null takes image, img, text, sentence or x
label: null  # null takes label, fine_label, character or y
user: null  # null takes writer_id, user_id, user, client_id, speaker_id or character_id
partitioner: null  # such as PathologicalPartitioner, in place of the partition group
partitioner_args: {}  # such as +data.partitioner_args.num_classes_per_partition=2
task: auto  # classification, regression, next_token, multi_label, survival, segmentation or reconstruction
size: null  # pixels a side; null keeps the size of the first image
mean: null  # public constants for (x - mean) / std; null is 127.5 for images, and inferred for arrays
std: null  # null is 63.75 for images
tokens: auto  # character or word; auto is characters for next_token, and otherwise words, or characters in scripts with no spaces
length: 64  # tokens in an example
vocabulary_size: 2000  # the commonest tokens to keep
