"""train.py as one of two nodes, with a short default timeout for joining the process group."""

import os
import time
from datetime import timedelta
from importlib import import_module
from pathlib import Path

from subcat_torch.cli.hydra_main import train
from subcat_torch.experiment import trainer

trainer.DEFAULT_JOIN_TIMEOUT = timedelta(seconds=int(os.environ["JOIN_TIMEOUT_SECONDS"]))
# The timeout would otherwise include the other node's imports.
import_module("subcat_torch.experiment.runner")
import_module("subcat_torch.experiment.module")
Path(f"ready{os.environ['NODE_RANK']}").touch()
while len(list(Path().glob("ready?"))) < 2:
    time.sleep(0.05)
train()
