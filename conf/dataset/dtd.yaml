name: dtd
root: null
layout: lists
protocol: lists
inside: [dtd]
song_components: 256
archive:
  url: https://www.robots.ox.ac.uk/~vgg/data/dtd/download/dtd-r1.0.1.tar.gz
  sha256: e42855a52a4950a3b59612834602aa253914755c95b0cff9ead6d07395f8e205
