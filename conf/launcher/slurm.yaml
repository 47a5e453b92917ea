# @package _global_
# A Slurm job array, through submitit. Add hydra.launcher.partition=NAME and the like.
defaults:
  - override /hydra/launcher: submitit_slurm

launcher:
  kind: slurm

hydra:
  launcher:
    name: subcat
    timeout_min: 240
    gpus_per_node: ${oc.select:devices,1}
    cpus_per_task: 8
    mem_gb: 32
