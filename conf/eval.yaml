defaults:
  - run
  - features: null
  - classifier: null
  - dataset: demo
  - _self_
  # A dataset may choose these, but here the model file does.
  - override features: null
  - override classifier: null
  - override hydra/job_logging: none

model: ???
backbone:
  weights: null # the weights file's new path, if it has moved
range: null # the value range of high-bit-depth images, if it differs from the training images'
