# @package _global_
# DTD-J: an image has every attribute that its joint annotation names.
defaults:
  - dtd@dataset
  - override /classifier: one_vs_rest

dataset:
  name: dtd_joint
  variant_of: dtd
  joint: true
