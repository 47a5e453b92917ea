"""JPEG files and network weights for timings, on a machine that may have no data or network."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from safetensors.torch import save_file

from subcat_torch.config.compose import compose_settings
from subcat_torch.utils.threads import parallel_map

QUALITY = 85


def write_jpegs(paths: Sequence[Path], sizes: Sequence[Sequence[int]], labels: Sequence[int]):
    """Write distinct images of anisotropic noise, whose two scales depend on the label."""

    def write_image(index):
        (height, width), label, random = sizes[index], labels[index], np.random.default_rng(index)
        knots = 2 + height // (3 + label % 7), 2 + width // (3 + label // 7), 3
        coarse = random.integers(60, 180, knots, np.uint8)
        image = cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)
        image += random.integers(0, 24, (height, width, 1), np.uint8)
        paths[index].parent.mkdir(parents=True, exist_ok=True)
        paths[index].write_bytes(
            cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, QUALITY])[1]
        )

    list(parallel_map(write_image, range(len(paths))))


def write_like_dtd(
    root: Path,
    class_count: int,
    images_per_class: int,
    side_range: tuple[int, int],
    split_count: int,
):
    """Write DTD's layout: a split's train, val and test lists each have a third of each class."""
    random = np.random.default_rng(0)
    names = np.array(
        [[f"c{c}/{n}.jpg" for n in range(images_per_class)] for c in range(class_count)]
    )
    sizes = random.integers(*side_range, (names.size, 2), endpoint=True).tolist()
    labels = np.arange(class_count).repeat(images_per_class).tolist()
    write_jpegs([root / "images" / name for name in names.flat], sizes, labels)
    (root / "labels").mkdir()
    for split in range(1, split_count + 1):
        thirds = np.split(random.permuted(names, axis=1), 3, 1)
        for part, members in zip(("train", "val", "test"), thirds, strict=True):
            (root / "labels" / f"{part}{split}.txt").write_text("\n".join(members.flat))


def write_random_weights(path: Path, backbone: str):
    """Write untrained weights, which take as long to run as pretrained ones."""
    import timm

    name = compose_settings({"backbone": backbone}).features["deep"].backbone.name
    save_file(timm.create_model(name, num_classes=0).state_dict(), path)
