"""Flower carries the messages: a ClientApp around the client step, and a Strategy around the coordinator."""
