# Sort by label, cut into shards, and assign them at random.
name: shards
shards_per_client: 2  # about the number of classes that a client sees
