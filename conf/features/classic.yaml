# Fisher vectors of five descriptors, and two histograms of local binary patterns.
ifv:
  kind: fisher
  weight: ${weights.ifv}
  kernel: ${kernel}
  descriptor: ${descriptor}
  codebook: ${codebook}
colour:
  kind: fisher
  weight: 0.033
  kernel: ${kernel}
  descriptor: {kind: patch, side: 3, rgb: true, step: 3, scales: [1.0, 0.5, 0.25]}
  codebook: ${codebook}
fine:
  kind: fisher
  weight: 0.033
  kernel: ${kernel}
  descriptor: {kind: sift, convention: vlfeat, bin_size: 2, step: 3, scales: [1.0],
    scaling: image, root: true, contrast_floor: 1.0e-5}
  codebook: &small
    dimensions: ${codebook.dimensions}
    components: 128
    adaptive: ${codebook.adaptive}
    samples_per_component: 500
    iterations: ${codebook.iterations}
    occupancy: ${codebook.occupancy}
    min_gradient_to_noise: ${codebook.min_gradient_to_noise}
    approximate: ${codebook.approximate}
    stored_bits: ${codebook.stored_bits}
patches:
  kind: fisher
  weight: 0.033
  kernel: ${kernel}
  descriptor: {kind: patch, side: 5, rgb: false, step: 3, scales: [1.0, 0.5, 0.25]}
  codebook: *small
filters:
  kind: fisher
  weight: 0.033
  kernel: ${kernel}
  descriptor: {kind: mr8, step: 3, scales: [1.0, 0.5]}
  codebook: *small
# Novelty is computed from these, which have no codebook.
lbp:
  kind: mean
  weight: 0.017
  kernel: exp_chi2
  descriptor: {kind: lbp, circles: [[8, 1], [16, 2], [24, 3]], cell: 8, step: 8, scales: [1.0]}
directed_lbp:
  kind: mean
  weight: 0.017
  kernel: exp_chi2
  descriptor: {kind: lbp_vq, cell: 8, step: 8, scales: [1.0]}
