# The 48 Leung-Malik filters.
kind: lm
step: 2
scales: [1.0]
