# A(x) is the attributes learned on x, under an RBF kernel unless it says linear. The paper does not
# list what its two "Combined" rows combine; here it is everything in the rows just above them.
title: Cimpoi et al., Table 3
overrides: [experiment=cimpoi2014]
columns:
  - {name: kth_tips2b}
  - {name: fmd, overrides: [dataset.split_count=14]}
rows:
  - name: A(IFV), linear
    overrides: [features=attributes_ifv]
    published: {kth_tips2b: [62.9, 3.8], fmd: [49.8, 1.3]}
  - name: A(IFV)
    overrides: [features=attributes_ifv, features.attributes_ifv.kernel=rbf]
    published: {kth_tips2b: [66.0, 4.3], fmd: [52.4, 1.3]}
  - name: A(both), linear
    overrides: [features=attributes]
    published: {kth_tips2b: [71.2, 0.6], fmd: [55.9, 2.3]}
  - name: A(both)
    overrides: [features=attributes, features.attributes.kernel=rbf]
    published: {kth_tips2b: [72.0, 0.5], fmd: [58.0, 1.8]}
  - name: A(IFV) + A(both)
    overrides:
      - "features=[attributes_ifv,attributes]"
      - features.attributes_ifv.kernel=rbf
      - features.attributes.kernel=rbf
    published: {kth_tips2b: [73.8, 1.3], fmd: [61.1, 1.4]}
  - name: network
    overrides: [features=deep]
    published: {kth_tips2b: [70.7, 1.6], fmd: [60.7, 2.1]}
  - name: RGB
    overrides: [features=ifv_rgb]
    published: {kth_tips2b: [58.8, 2.5], fmd: [47.0, 2.7]}
  - name: IFV + RGB
    overrides: ["features=[ifv,ifv_rgb]"]
    published: {kth_tips2b: [67.5, 3.3], fmd: [63.3, 1.9]}
  - name: IFV + A(IFV)
    overrides: ["features=[ifv,attributes_ifv]", features.attributes_ifv.kernel=rbf]
    published: {kth_tips2b: [70.2, 2.4], fmd: [60.1, 1.6]}
  - name: RGB + A(IFV)
    overrides: ["features=[ifv_rgb,attributes_ifv]", features.attributes_ifv.kernel=rbf]
    published: {kth_tips2b: [70.9, 3.5], fmd: [61.3, 2.0]}
  - name: IFV + RGB + A(IFV)
    overrides: ["features=[ifv,ifv_rgb,attributes_ifv]", features.attributes_ifv.kernel=rbf]
    published: {kth_tips2b: [74.6, 3.0], fmd: [65.4, 2.0]}
  - name: IFV + A(both)
    overrides: ["features=[ifv,attributes]", features.attributes.kernel=rbf]
    published: {kth_tips2b: [75.6, 1.8], fmd: [65.5, 1.2]}
  - name: network + A(IFV)
    overrides: ["features=[deep,attributes_ifv]", features.attributes_ifv.kernel=rbf]
    published: {kth_tips2b: [75.4, 1.8], fmd: [64.6, 1.6]}
  - name: network + A(both)
    overrides: ["features=[deep,attributes]", features.attributes.kernel=rbf]
    published: {kth_tips2b: [73.7, 1.8], fmd: [64.1, 1.5]}
  - name: IFV + network + A(IFV)
    overrides: ["features=[ifv,deep,attributes_ifv]", features.attributes_ifv.kernel=rbf]
    published: {fmd: [66.7, 1.7]}
  - name: IFV + network + A(both)
    overrides: ["features=[ifv,deep,attributes]", features.attributes.kernel=rbf]
    published: {kth_tips2b: [76.4, 2.8], fmd: [66.9, 1.6]}
  - name: IFV + network + A(IFV) + A(both)
    overrides:
      - "features=[ifv,deep,attributes_ifv,attributes]"
      - features.attributes_ifv.kernel=rbf
      - features.attributes.kernel=rbf
    published: {fmd: [67.1, 1.5]}
