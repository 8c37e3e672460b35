"""Attacks on a configuration, through the real training path, and the bundle for a privacy officer."""
