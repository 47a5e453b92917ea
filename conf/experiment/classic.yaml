# @package _global_
# No pretrained weights, and so no download.
defaults:
  - override /features: classic
