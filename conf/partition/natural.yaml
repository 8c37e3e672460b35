# A client for each of the data's own users. Refused where the data has none.
name: natural
