name: curet
root: null
layout: leaves
protocol: halves
split_count: 20
archive:
  url: http://www.robots.ox.ac.uk/~vgg/research/texclass/data/curetcol.zip
  sha256: null # none is published
