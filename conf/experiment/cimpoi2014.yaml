# @package _global_
# Section 4.1 of Cimpoi et al. The encoders' defaults are already the paper's.
defaults:
  - override /features: ifv_deep
  - override /descriptor: sift_2014
  - override /backbone: alexnet
  - override /classifier: one_vs_rest

max_pixels: null
detail_weight: 0
orientations: 1
kernel: linear

backbone:
  view: crop

weights:
  ifv: 1.0
  deep: 1.0
  other: 1.0

# For the other classifiers.
fusion:
  multiclass: one_vs_rest
  C: [10, 1, 100]
  term: 1.0

classifier:
  balanced: false

codebook:
  dimensions: 80 # from the authors' code; the text gives none
  components: 256
  adaptive: false
  occupancy: 0
  approximate: false
  stored_bits: null
