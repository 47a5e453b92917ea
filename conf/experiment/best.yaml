# @package _global_
# Two backbones that were trained in different ways, and so make different mistakes.
defaults:
  - override /features: [ifv_deep, clip]
  - override /backbone: dinov2_large

weights:
  deep: 0.6
