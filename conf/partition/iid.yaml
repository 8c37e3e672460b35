# Equal shares, at random.
name: iid
