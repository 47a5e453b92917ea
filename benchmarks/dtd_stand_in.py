"""Write a substitute for DTD, to measure time, memory and disk. Accuracy on it is meaningless.

Every name in DTD's official lists gets a JPEG of 300 to 640 px a side, cropped from other photos.
"""

import argparse
import shutil
from pathlib import Path

import cv2
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("lists", type=Path, help="the directory with train1.txt, val1.txt, ...")
parser.add_argument("photos", type=Path, help="a directory of JPEGs, such as FMD's")
parser.add_argument("out", type=Path)
arguments = parser.parse_args()

shutil.copytree(arguments.lists, arguments.out / "labels", copy_function=shutil.copyfile)
lists = (arguments.lists / f"{part}1.txt" for part in ("train", "val", "test"))
names = sorted(name for path in lists for name in path.read_text().split())
photos, random = sorted(arguments.photos.rglob("*.jpg")), np.random.default_rng(0)
for index, name in enumerate(names):
    photo = cv2.imread(str(photos[index * len(photos) // len(names)]))
    shape = np.array(photo.shape[:2])
    height, width = (shape * random.uniform(0.5, 1, 2)).astype(int)
    top, left = random.integers(0, shape - (height, width) + 1)
    crop = np.rot90(photo[top : top + height, left : left + width], random.integers(4))
    resized = cv2.resize(crop, random.integers(300, 641, 2).tolist(), interpolation=cv2.INTER_CUBIC)
    (arguments.out / "images" / name).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(arguments.out / "images" / name), resized)
