"""The `data` config group: one module for each kind of input."""
