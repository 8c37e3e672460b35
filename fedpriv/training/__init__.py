"""Client trainers and server optimisers."""
