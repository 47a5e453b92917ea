library: timm
name: resnet50.a1_in1k
weights: null
size: 224
pooling: network
precision: full
