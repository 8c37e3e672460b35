# Updates within the leading directions of updates on public data. It needs public.fraction or a path.
name: subspace
dimension: 100  # numbers sent; each adds one copy of the model to the download
refresh: 5  # rounds from one basis to the next
path: null  # public data in the form of data.path, or a folder with one entry for each set; null is the public split
sets: 1  # of public data; the one nearest the clients' updates is chosen privately
probes: 2  # with several sets: the first rounds, which measure their distances and do not train
