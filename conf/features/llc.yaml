# Locality-constrained linear coding.
llc:
  kind: llc
  weight: ${weights.other}
  kernel: ${kernel}
  descriptor: ${descriptor}
  vocabulary: ${vocabulary}
  words: 10000
  whitened: null
  root: false
  nearest: 5
  ridge: 1.0e-4 # as a fraction of the trace
