# Updates within the leading directions of updates on public data. It needs public.fraction.
name: subspace
dimension: 100  # numbers sent; each adds one copy of the model to the download
refresh: 5  # rounds from one basis to the next
sets: 1  # cut the public data into this many consecutive sets, and use the one nearest the clients' updates
probes: 2  # with several sets: the first rounds, which measure their distances and do not train
