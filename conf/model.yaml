# The model. The files in features/ and classifier/ interpolate the keys below.
defaults:
  - _self_
  - features: ifv_deep
  - descriptor: sift
  - backbone: dinov2_small
  - classifier: subcategory

seed: 0

range: null # of high-bit-depth images: white, or [black, white]; null infers it
max_pixels: 1310720 # larger images are shrunk to this many; null disables shrinking
detail_weight: 0.3 # the weight of the full-resolution feature, which only large images get
# auto adds rotated copies of some images, in the classes that direction does not define. 1 adds
# none, 2 adds every image rotated by 90 degrees, and 4 all three rotations.
orientations: auto

# Each feature's weight in the kernel, normalized over the active features.
weights:
  ifv: 0.1
  deep: 0.9
  other: 0.1 # each

kernel: rbf # or linear, hellinger, chi2, exp_chi2, polynomial
gamma: 1.0 # of polynomial; exp_chi2 and rbf divide it by the mean squared distance
degree: 3 # of polynomial

# Of Fisher vectors.
codebook:
  dimensions: 64 # after PCA
  components: 256
  adaptive: true # halve the components, down to 16, until each has half its samples
  samples_per_component: 1000
  iterations: 30 # of EM, at most
  occupancy: 0.15 # the fraction of the squared norm for the components' descriptor counts
  min_gradient_to_noise: 0.5 # with occupancy, gradients under this fraction of sampling noise shrink
  approximate: true # on a CPU: 16-bit integers, no posteriors under 3e-4, and early EM on subsets
  stored_bits: 3 # per entry of a model's training vectors, from 2 to 5; null keeps float16

# Of the poolings over visual words.
vocabulary:
  samples_per_word: 100
  iterations: 10 # of k-means

# Where the 47 attributes are learned, for features=attributes.
attributes:
  dataset: dtd
  root: null # null downloads it

# Where the default classifier departs from Song et al.'s.
fusion:
  multiclass: least_squares # the multiclass SVM; or one_vs_one, one_vs_rest
  C: 10
  # The weight of the subcategories beside the multiclass SVM. From a list, the training folds
  # select the first, unless another is more accurate.
  term: [0, 0.25, 0.5, 1]

neighbors: gram # or faiss
svdd: batched # or cvxpylayers
