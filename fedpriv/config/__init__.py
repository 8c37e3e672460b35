"""From overrides such as `privacy=local clip.norm=0.5` to a planned run. Hydra goes no deeper than here."""
