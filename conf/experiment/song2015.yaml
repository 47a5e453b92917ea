# @package _global_
# Section 5.1 of Song et al.
defaults:
  - override /features: ifv_deep
  - override /descriptor: sift_2014
  - override /backbone: alexnet
  - override /classifier: subcategory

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

codebook:
  dimensions: 64
  adaptive: false
  occupancy: 0
  approximate: false
  stored_bits: null
  components: ${oc.select:dataset.song_components,64}

fusion:
  multiclass: one_vs_rest # the text says only "multiclass SVM"; this is nearest its figures
  C: 1.6
  term: 1.0

classifier:
  balanced: false
  landmarks: null

neighbors: faiss
svdd: cvxpylayers
