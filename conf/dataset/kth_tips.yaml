name: kth_tips
root: null
layout: leaves
protocol: halves
split_count: 20
archive:
  url: https://www.csc.kth.se/cvap/databases/kth-tips/kth_tips_col_200x200.tar
  md5: 4f92fe540feb4f3c66938291e4516f6c
