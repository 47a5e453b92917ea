# Plain counts of visual words, for the kernels that suit histograms.
histogram:
  kind: bovw
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
  vocabulary: ${vocabulary}
  words: 1024
  whitened: null
  root: false
