"""A model outside the round: brought from Python, applied to new rows, or fine-tuned for each client."""
