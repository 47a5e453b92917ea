title: Cimpoi et al., Table 2
measure: Accuracy or mAP
overrides: [experiment=cimpoi2014]
columns:
  - {name: IFV, overrides: [features=ifv]}
  - {name: BoVW, overrides: [features=bovw]}
  - {name: VLAD, overrides: [features=vlad]}
  - {name: LLC, overrides: [features=llc]}
  - {name: KCB, overrides: [features=kcb]}
  - {name: network, overrides: [features=deep]}
  - {name: both, overrides: [features=ifv_deep]}
rows:
  - name: CUReT
    dataset: curet
    published:
      IFV: [99.5, 0.4]
      BoVW: [98.1, 0.9]
      VLAD: [98.8, 0.6]
      LLC: [97.1, 0.4]
      KCB: [97.7, 0.6]
      network: [97.9, 0.4]
      both: [99.8, 0.1]
  - name: UMD
    dataset: umd
    published:
      IFV: [99.2, 0.4]
      BoVW: [98.1, 0.8]
      VLAD: [99.3, 0.4]
      LLC: [98.4, 0.7]
      KCB: [98.0, 0.9]
      network: [96.4, 0.7]
      both: [99.5, 0.3]
  - name: UIUC
    dataset: uiuc
    published:
      IFV: [97.0, 0.9]
      BoVW: [96.1, 2.4]
      VLAD: [96.5, 1.8]
      LLC: [96.3, 0.1]
      KCB: [91.4, 1.4]
      network: [94.2, 1.1]
      both: [99.0, 0.5]
  - name: KTH-TIPS
    dataset: kth_tips
    published:
      IFV: [99.7, 0.1]
      BoVW: [98.6, 1.0]
      VLAD: [99.2, 0.8]
      LLC: [98.1, 0.8]
      KCB: [98.5, 0.8]
      network: [96.9, 0.9]
      both: [99.8, 0.2]
  - name: KTH-TIPS2-a
    dataset: kth_tips2a
    published:
      IFV: [82.2, 4.6]
      BoVW: [74.8, 5.4]
      VLAD: [76.5, 5.2]
      LLC: [75.7, 5.6]
      KCB: [72.3, 4.5]
      network: [78.4, 2.0]
      both: [84.7, 1.5]
  - name: KTH-TIPS2-b
    dataset: kth_tips2b
    published:
      IFV: [69.3, 1.0]
      BoVW: [58.4, 2.2]
      VLAD: [63.1, 2.1]
      LLC: [57.6, 2.3]
      KCB: [58.3, 2.2]
      network: [70.7, 1.6]
      both: [76.2, 3.1]
  - name: FMD
    dataset: fmd
    overrides: [dataset.split_count=14]
    published:
      IFV: [58.2, 1.7]
      BoVW: [49.5, 1.9]
      VLAD: [52.6, 1.5]
      LLC: [50.4, 1.6]
      KCB: [45.1, 1.9]
      network: [60.7, 2.0]
      both: [65.5, 1.3]
  - name: DTD
    dataset: dtd
    published:
      IFV: [61.2, 1.0]
      BoVW: [55.5, 1.1]
      VLAD: [59.7, 1.1]
      LLC: [54.7, 1.1]
      KCB: [53.2, 1.6]
      network: [54.8, 0.9]
      both: [66.7, 0.9]
  - name: DTD mAP
    dataset: dtd
    metric: map
    published:
      IFV: [63.5, 1.0]
      BoVW: [54.9, 0.9]
      VLAD: [61.3, 0.8]
      LLC: [54.3, 1.0]
      KCB: [52.5, 1.3]
      network: [55.0, 1.1]
      both: [69.4, 1.2]
  - name: DTD-J mAP
    dataset: dtd
    metric: map
    overrides: [+dataset.joint=true]
    published:
      IFV: [63.5, 0.9]
      BoVW: [56.1, 0.8]
      VLAD: [61.1, 0.7]
      LLC: [54.8, 1.0]
      KCB: [53.2, 0.8]
      network: [48.9, 1.1]
      both: [68.9, 0.9]
