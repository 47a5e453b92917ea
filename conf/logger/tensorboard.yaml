# Lightning's TensorBoardLogger, in the run directory's lightning_logs/tensorboard.
kind: tensorboard
