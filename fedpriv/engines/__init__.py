"""Ways to run a client algorithm fast. Each must give the updates of the reference loop."""
