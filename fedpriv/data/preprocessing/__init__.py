"""Schemas, and the encoding of records as a model's inputs."""
