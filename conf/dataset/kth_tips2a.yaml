name: kth_tips2a
root: null
layout: samples
protocol: test_on_one_sample
inside: [kth-tips2-a_col_200x200, KTH-TIPS2-a]
archive:
  url: https://www.csc.kth.se/cvap/databases/kth-tips/kth-tips2-a_col_200x200.tar
  md5: 911eb17220748fa36e6524aea71db7d7
