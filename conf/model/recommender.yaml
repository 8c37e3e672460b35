# A factorisation machine on columns of ids (data=table data.encoding=ids).
name: recommender
rank: 4  # factors for each id; 0 leaves out the pairwise terms
