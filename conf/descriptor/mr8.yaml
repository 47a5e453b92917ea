# The 8 maximum responses of 38 filters.
kind: mr8
step: 2
scales: [1.0]
