"""PATE: private teachers vote on public examples, and a student learns from the noisy answers."""
