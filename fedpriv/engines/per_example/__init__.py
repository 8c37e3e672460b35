"""Engines that compute clipped per-example gradients for DP-SGD."""
