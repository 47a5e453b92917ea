# The image's histogram of rotation-invariant uniform local binary patterns.
lbp:
  kind: mean
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: {kind: lbp, circles: [[8, 1], [16, 2], [24, 3]], cell: 8, step: 8, scales: [1.0]}
