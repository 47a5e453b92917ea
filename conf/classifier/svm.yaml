# The multiclass SVM alone.
kind: svm
multiclass: ${fusion.multiclass}
C: ${fusion.C}
balanced: true # every class counts equally, however few images it has
folds: 5 # for calibration
landmarks: 8000 # the subset for all but the multiclass SVM; null uses every image
