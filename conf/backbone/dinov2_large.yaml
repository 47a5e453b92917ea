library: timm
name: vit_large_patch14_dinov2.lvd142m
weights: null
size: 224
view: whole
pooling: extremes
precision: mixed
