# A bag of visual words.
bovw:
  kind: bovw
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
  vocabulary: ${vocabulary}
  words: 4096
  whitened: 100 # principal components; null disables whitening
  root: true
