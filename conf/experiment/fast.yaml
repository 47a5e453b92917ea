# @package _global_
# The small backbone alone, at a lower resolution.
defaults:
  - override /features: deep

backbone:
  size: 182
