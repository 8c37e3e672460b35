# User-level DP. A trusted server adds the noise.
defaults:
  - _budget
  - _self_
name: central
