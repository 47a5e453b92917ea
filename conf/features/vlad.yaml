# Sums of the residuals from each visual word.
vlad:
  kind: vlad
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
  vocabulary: ${vocabulary}
  words: 512
  whitened: 100 # principal components; null disables whitening
  root: true
