title: Cimpoi et al., Table 1
measure: mAP on DTD
overrides: [experiment=cimpoi2014]
columns:
  - {name: linear, dataset: dtd, metric: map, overrides: [kernel=linear]}
  - {name: Hellinger, dataset: dtd, metric: map, overrides: [kernel=hellinger]}
  - {name: additive χ², dataset: dtd, metric: map, overrides: [kernel=chi2]}
  - {name: exponential χ², dataset: dtd, metric: map, overrides: [kernel=exp_chi2]}
rows:
  - name: MR8
    overrides: [features=histogram, features.histogram.words=470, descriptor=mr8]
    published: {linear: [15.9, 0.8], Hellinger: [19.7, 0.8], additive χ²: [24.1, 0.7], exponential χ²: [30.7, 0.7]}
  - name: LM
    overrides: [features=histogram, features.histogram.words=470, descriptor=lm]
    published: {linear: [18.8, 0.5], Hellinger: [25.8, 0.8], additive χ²: [31.6, 1.1], exponential χ²: [39.7, 1.1]}
  - name: 3×3 patches
    overrides: [features=histogram, features.histogram.words=1024, descriptor=patch3]
    published: {linear: [14.6, 0.6], Hellinger: [22.3, 0.7], additive χ²: [26.0, 0.8], exponential χ²: [30.7, 0.9]}
  - name: 7×7 patches
    overrides: [features=histogram, features.histogram.words=1024, descriptor=patch7]
    published: {linear: [18.0, 0.4], Hellinger: [26.8, 0.7], additive χ²: [31.6, 0.8], exponential χ²: [37.1, 1.0]}
  - name: LBP
    overrides: [features=lbp]
    published: {linear: [8.2, 0.4], Hellinger: [9.4, 0.4], additive χ²: [14.2, 0.6], exponential χ²: [24.8, 1.0]}
  - name: LBP-VQ
    overrides: [features=histogram, features.histogram.words=512, descriptor=lbp_vq]
    published: {linear: [21.1, 0.8], Hellinger: [23.1, 1.0], additive χ²: [28.5, 1.0], exponential χ²: [34.7, 1.3]}
  - name: SIFT
    overrides: [features=histogram, features.histogram.words=1024, descriptor=sift_2014]
    published: {linear: [34.7, 0.8], Hellinger: [45.5, 0.9], additive χ²: [49.7, 0.8], exponential χ²: [53.8, 0.8]}
