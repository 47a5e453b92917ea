# fc7
library: torchvision
name: alexnet
weights: null
size: 224
view: whole
pooling: network
precision: full
