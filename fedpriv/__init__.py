"""Differentially private federated learning."""
