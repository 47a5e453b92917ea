# The mean of an image's descriptors.
mean:
  kind: mean
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
