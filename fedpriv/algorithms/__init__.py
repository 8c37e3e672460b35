"""The learning algorithms: what a client does with its data, and what the server does with the result."""
