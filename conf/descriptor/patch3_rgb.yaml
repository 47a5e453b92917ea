# Color patches of 3 x 3 pixels, without normalization.
kind: patch
side: 3
rgb: true
step: 1
scales: [1.0]
