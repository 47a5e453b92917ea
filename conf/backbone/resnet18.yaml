library: timm
name: resnet18.a1_in1k
weights: null
size: 224
view: whole
pooling: network
precision: full
