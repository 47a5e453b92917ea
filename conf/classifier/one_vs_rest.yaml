# Cimpoi et al.'s: an SVM per class, each with an independent probability.
kind: svm
multiclass: one_vs_rest
C: [10, 1, 100] # selected on validation images; a tie goes to the earlier
balanced: false
folds: 5 # for calibration, and for C where the dataset has no validation images
landmarks: 8000 # the subset for all but the multiclass SVM; null uses every image
