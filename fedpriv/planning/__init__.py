"""From settings to a plan: requirements, noise calibration and the privacy statement."""
