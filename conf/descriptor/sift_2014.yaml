# Dense SIFT as the text of both papers gives it.
kind: sift
convention: vlfeat
bin_size: 6
step: 2
scales: [1.0, 1.259921, 1.587401, 2.0, 2.519842] # 2^(i/3)
scaling: image
root: false
contrast_floor: 1.0e-5
