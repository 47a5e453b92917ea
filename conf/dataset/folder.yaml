# A directory per class, cross-validated; or train/ and test/, each with a directory per class.
name: folder
root: null
layout: folder
protocol: folds
split_count: 5
