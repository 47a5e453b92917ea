ifv:
  kind: fisher
  weight: ${weights.ifv}
  kernel: ${kernel}
  descriptor: ${descriptor}
  codebook: ${codebook}
