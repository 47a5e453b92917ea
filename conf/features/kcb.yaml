# A kernel codebook.
kcb:
  kind: kcb
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
  vocabulary: ${vocabulary}
  words: 10000
  whitened: null
  root: true
  nearest: 5
  width: 0.25 # relative to the RMS distance from a descriptor to its visual word
