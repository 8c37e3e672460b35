"""Noise distributions, and the server's noise over the rounds of a phase."""
