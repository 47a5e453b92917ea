# One SVM per subcategory, whose members are reassigned in each round.
kind: latent_svm
multiclass: one_vs_one # or one_vs_rest, least_squares
C: 1.6
balanced: true # of the plain SVM that is reported beside it
folds: 5 # for calibration
landmarks: 8000 # the subset for all but the multiclass SVM; null uses every image
rounds: 5 # at most
# How the initial subcategories are found, as in subcategory.yaml.
feature: null
clustering: llc
subcategory_size: 20
sparsity: 15
locality: 0.01
