# The paper draws these as bars, and leaves out sparse subspace clustering.
title: Song et al., Figure 6
overrides: [experiment=song2015]
columns: [{name: kth_tips2b}, {name: fmd}, {name: dtd}]
rows:
  - {name: k-means, overrides: [classifier.clustering=kmeans]}
  - {name: spectral clustering, overrides: [classifier.clustering=spectral]}
  - {name: latent SVM, overrides: [classifier=latent_svm]}
  - {name: sparse subspace clustering, overrides: [classifier.clustering=ssc]}
  - name: locality-constrained
    overrides: [ablations=true]
    published: {kth_tips2b: [79.3, 2.7], fmd: [68.4, 1.5], dtd: [67.8, 1.6]}
