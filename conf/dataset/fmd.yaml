name: fmd
root: null
layout: folder
protocol: halves
split_count: 4
inside: [FMD, image]
archive:
  url: https://people.csail.mit.edu/celiu/CVPR2010/FMD/FMD.zip
  sha256: 254475ddb37bf0fe1383ff9ea61eb71042db33af1f9a9aa8747391a72135b8f8
