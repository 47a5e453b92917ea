name: umd
root: null
layout: leaves
protocol: halves
split_count: 20
archive:
  - url: http://users.umiacs.umd.edu/~fer/High-resolution-data-base/textures-1.zip
    md5: 818b5b13035374cffd4db604e718ddbf
  - url: http://users.umiacs.umd.edu/~fer/High-resolution-data-base/textures-2.zip
    md5: e9853d0f7eaa9e57c4756e9017d0cbc9
