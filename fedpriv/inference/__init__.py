"""A finished run's model: loaded, applied to new rows, or fine-tuned for each client."""
