library: timm
name: vit_base_patch14_dinov2.lvd142m
weights: null
size: 336
pooling: statistics
precision: mixed
