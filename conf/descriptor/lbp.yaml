# Histograms of rotation-invariant uniform local binary patterns, to be averaged.
kind: lbp
circles: [[8, 1], [16, 2], [24, 3]] # points and radius
cell: 8
step: 8 # equal to cell, so that every pixel counts once
scales: [1.0]
