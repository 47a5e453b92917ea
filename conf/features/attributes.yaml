# DTD's 47 attributes, from Fisher vectors and the backbone.
attributes:
  kind: attributes
  weight: ${weights.other}
  kernel: ${kernel}
  dataset: ${attributes.dataset}
  root: ${attributes.root}
  max_pixels: ${max_pixels}
  features:
    ifv:
      kind: fisher
      weight: ${weights.ifv}
      descriptor: ${descriptor}
      codebook: ${codebook}
    deep:
      kind: backbone
      weight: ${weights.deep}
      backbone: ${backbone}
