# fc7, with torchvision's weights as timm publishes them.
library: timm
name: vgg16.tv_in1k
weights: null
size: 224
view: whole
pooling: network
precision: full
