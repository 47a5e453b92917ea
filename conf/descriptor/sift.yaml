kind: sift
convention: vlfeat # or kornia
bin_size: 4
step: 4
# Factors on the size of the image, in half octaves.
scales: [1.0, 0.7071, 0.5, 0.3536, 0.25, 0.1768, 0.125, 0.0884, 0.0625]
scaling: image # or bins, which scales the bin size and smooths the image instead
root: true
contrast_floor: 1.0e-5
