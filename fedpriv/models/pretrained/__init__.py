"""Models that start from weights in a file: a Hugging Face backbone, or the user's own checkpoint."""
