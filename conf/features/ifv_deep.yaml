ifv:
  kind: fisher
  weight: ${weights.ifv}
  kernel: ${kernel}
  descriptor: ${descriptor}
  codebook: ${codebook}
deep:
  kind: backbone
  weight: ${weights.deep}
  kernel: ${kernel}
  backbone: ${backbone}
