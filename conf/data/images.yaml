# Image files in folders.
name: images
path: null  # the top folder, which may hold train/ and test/
test_path: null  # a separate test set, in the same form
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of the examples, whoever holds them
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
layout: class  # the folders above each image: class, user/class or class/user
size: 32  # pixels a side, after scaling and cropping centrally
colour: true  # false reads them as grey
mean: 127.5  # pixels from 0 to 255 become (x - mean) / std
std: 63.75  # a public constant, like mean
