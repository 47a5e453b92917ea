"""Copy a random third of each sample of KTH-TIPS2-b, for networks too slow to run on all of it.

kth_third.py KTH_DIR/KTH-TIPS2-b THIRD
"""

import shutil
import sys
from pathlib import Path

import numpy as np

source, target = map(Path, sys.argv[1:])
samples = np.array(sorted(source.glob("*/sample_*/*")), object).reshape(44, 108)
for path in np.random.default_rng(0).permuted(samples, axis=1)[:, :36].flat:
    (directory := target / path.parent.relative_to(source)).mkdir(parents=True, exist_ok=True)
    shutil.copy(path, directory)
