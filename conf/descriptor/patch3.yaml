# Gray patches of 3 x 3 pixels, normalized for contrast.
kind: patch
side: 3
rgb: false
step: 1
scales: [1.0]
