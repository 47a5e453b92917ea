name: kth_tips2b
root: null
layout: samples
protocol: train_on_one_sample
inside: [KTH-TIPS2-b]
archive:
  url: https://www.csc.kth.se/cvap/databases/kth-tips/kth-tips2-b_col_200x200.tar
  sha256: b2f70055f916af92be3761d868fb386944ec4e1473b71ebe39765d69ad358c1f
