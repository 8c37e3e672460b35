"""The plan, the client step, the coordinator and the run folder: one round, written once."""
