kind: subcategory
multiclass: ${fusion.multiclass}
C: ${fusion.C} # of the SVMs and of Eq. 5
balanced: true # every class counts equally, however few images it has
folds: 5 # for calibration
landmarks: 8000 # the subset for all but the multiclass SVM; null uses every image
feature: null # or the name of the only feature that the subcategories use, such as ifv
clustering: llc # Eq. 2; or kmeans, spectral (on distances), ssc (Eq. 1)
subcategory_size: 20 # images per subcategory, on average
sparsity: 15 # P in Eq. 2 and 8
locality: 0.01 # lambda in Eq. 2 and 8
averaged: 6 # M in Eq. 4
beta: 0.2 # Eq. 7
term: ${fusion.term}
neighbors: ${neighbors}
svdd: ${svdd}
