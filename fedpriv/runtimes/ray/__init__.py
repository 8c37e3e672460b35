"""Simulated clients on Ray actors."""
