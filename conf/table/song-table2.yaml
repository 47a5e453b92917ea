title: Song et al., Table 2
overrides: [experiment=song2015]
columns: [{name: kth_tips2b}, {name: fmd}, {name: dtd}]
rows:
  - name: IFV, SVM
    overrides: [features=ifv, ablations=true]
    metric: svm_accuracy
    published: {kth_tips2b: [65.4, 2.8], fmd: [56.5, 1.5], dtd: [58.4, 1.8]}
  - name: IFV, fused
    overrides: [features=ifv, ablations=true]
    published: {kth_tips2b: [71.5, 2.9], fmd: [61.2, 1.3], dtd: [62.3, 1.9]}
  - name: network, SVM
    overrides: [features=deep]
    metric: svm_accuracy
    published: {kth_tips2b: [73.0, 2.4], fmd: [65.3, 1.8], dtd: [53.2, 1.4]}
  - name: network, fused
    overrides: [features=deep]
    published: {kth_tips2b: [75.1, 2.5], fmd: [66.0, 1.4], dtd: [60.4, 1.3]}
  - name: both, SVM
    overrides: [ablations=true]
    metric: svm_accuracy
    published: {kth_tips2b: [75.4, 3.0], fmd: [65.2, 1.2], dtd: [65.1, 1.4]}
  - name: both, fused
    overrides: [ablations=true]
    published: {kth_tips2b: [79.3, 2.7], fmd: [68.4, 1.5], dtd: [67.8, 1.6]}
  # Section 5.2.1 says only that this is within 0.5 of the row above.
  - name: both, subcategories from IFV
    overrides: [classifier.feature=ifv]
