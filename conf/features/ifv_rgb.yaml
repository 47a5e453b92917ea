# Fisher vectors of 3 x 3 color patches.
ifv_rgb:
  kind: fisher
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: {kind: patch, side: 3, rgb: true, step: 1, scales: [1.0]}
  codebook: ${codebook}
