# Text by user, with labels or for next-token prediction.
name: text
path: null  # a file, or a folder of them
test_path: null  # a separate test set, in the same form
test_fraction: 0.2  # held out for scoring when there is no test set
hold_out: users  # whole users, or rows: that share of every user's examples
schema: null  # a public schema.json; null infers one
infer: auto  # private: from noisy statistics, within the budget; exact: outside it; auto: private given enough users
format: auto  # table, jsonl, script (NAME: speech), chat (NAME: on any line), lines (a text a line) or document (a text a file)
text: text  # the column or field of texts; in a table, a position from 1 also works
label: null  # the column of labels, or a list of them; without any, the task is next_token
user: null  # the column of user ids
unit: null  # under DP-SGD, the column whose texts are protected together; null is each text
names: []  # the columns of a table with no header
separator: null  # of a table; null finds it
charset: null  # such as cp932; null reads UTF-8, UTF-16 and Windows-1252, and guesses other scripts in a table
quotes: true  # false reads every quotation mark in a table as text
pattern: "*"  # the files to read in a folder
folders: users  # what each file or folder in data.path stands for: users, classes or none
drop_users: []  # user ids to leave out
task: auto  # classification, regression, next_token, multi_label or survival
tokens: auto  # character or word; auto is characters for next_token, and otherwise words, or characters in scripts with no spaces
length: 64  # tokens in an example
vocabulary_size: 2000  # the commonest tokens to keep
