"""Engines that train a block of clients in one pass."""
