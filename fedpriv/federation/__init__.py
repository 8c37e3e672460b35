"""The round, for any query: the coordinator, the client step, their messages and the checkpoint."""
