"""Comparisons: many runs on shared seeds, an equal search for each arm, and the statistics of the results."""
