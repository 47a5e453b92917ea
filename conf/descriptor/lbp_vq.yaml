# Histograms of uniform local binary patterns, to be quantized.
kind: lbp_vq
cell: 8
step: 2
scales: [1.0]
