# @package _global_
# One job on each visible GPU at a time. Without a GPU, a few jobs divide the cores.
defaults:
  - override /hydra/launcher: joblib

launcher:
  kind: gpus

hydra:
  launcher:
    n_jobs: -1 # at most this many at once; -1 is one per GPU, or up to 4 on a CPU
    batch_size: 1 # or joblib would queue several jobs on one process while a GPU is idle
