# The paper draws the variants as bars; only those that Table 2 repeats have numbers.
title: Song et al., Figure 5
overrides: [experiment=song2015, ablations=true]
columns: [{name: kth_tips2b}, {name: fmd}, {name: dtd}]
rows:
  - name: SVM
    metric: svm_accuracy
    published: {kth_tips2b: [75.4, 3.0], fmd: [65.2, 1.2], dtd: [65.1, 1.4]}
  - {name: between only, metric: between_only_accuracy}
  - {name: within only, metric: within_only_accuracy}
  - {name: contribution only, metric: contribution_only_accuracy}
  - {name: quality only, metric: quality_only_accuracy}
  - name: fused
    published: {kth_tips2b: [79.3, 2.7], fmd: [68.4, 1.5], dtd: [67.8, 1.6]}
