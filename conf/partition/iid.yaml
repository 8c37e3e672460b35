# Shares of one size, at random.
name: iid
