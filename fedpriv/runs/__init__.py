"""A run as a whole: loading its data and model, its folder, and what it writes."""
