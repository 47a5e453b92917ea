# The settings common to train.py and eval.py.
defaults:
  - launcher: plain # or gpus, slurm: how a sweep runs its jobs
  - logger: none # or csv, tensorboard
  - _self_

device: auto # cpu, cuda or cuda:N
fused: true # false runs the portable torch code in place of the Numba and Triton kernels
ablations: false # true also scores the variants of Song's Fig. 5, from the same fit
out: runs/${now:%Y-%m-%d_%H-%M-%S}

# A run writes its directory itself, after its settings have been validated.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${out}
    subdir: ${hydra.job.num}
  callbacks:
    sweep:
      _target_: subcat_torch.cli.hydra_main.SweepCallback
  hydra_logging: # Hydra's INFO messages, but not those of other libraries
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
