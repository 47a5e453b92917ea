deep:
  kind: backbone
  weight: ${weights.deep}
  kernel: ${kernel}
  backbone: ${backbone}
