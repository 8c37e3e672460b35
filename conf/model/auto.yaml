# linear on float features, lstm for next tokens, bag on labelled text, recommender on columns of ids.
name: auto
