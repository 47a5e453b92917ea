library: timm
name: vit_small_patch14_dinov2.lvd142m
weights: null
size: 336
view: whole
pooling: extremes
precision: mixed
