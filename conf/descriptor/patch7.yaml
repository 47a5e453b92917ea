# Gray patches of 7 x 7 pixels, normalized for contrast.
kind: patch
side: 7
rgb: false
step: 1
scales: [1.0]
