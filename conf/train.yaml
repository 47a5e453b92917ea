defaults:
  - run
  - model
  - dataset: demo
  - _self_
  - experiment: null
  - override hydra/job_logging: none

splits: null # all of the protocol's, or a list such as [1,2]

# One run in several processes.
devices: 1 # on each node: GPUs, or processes on a CPU
nodes: 1
# The process group's timeout: the seconds that a rank waits for the others, at the start and after
# each stage. null waits 10 minutes at the start, and 20 days after a stage.
rank_timeout: null
