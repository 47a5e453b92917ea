# @package _global_
# Generated textures, with features that need no download.
defaults:
  - override /features: ifv

dataset:
  name: demo
  root: null
  layout: generated
  protocol: halves
  split_count: 2
