defaults:
  - _common
  - _self_
name: momentum
momentum: 0.9
