"""Synthetic textures, in which each class has three subcategories."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.dataset_cache import get_cached_dataset

VERSION = 1  # part of the cached directory's name; increment it when the images change
SIDE = 96
IMAGES_PER_CLASS = 120
# The direction in degrees and the period in pixels of each subcategory.
SUBCATEGORIES = ((0, 9.0), (60, 15.0), (120, 24.0))

# Brightness in about [−1, 1] from two coordinates, in radians of the subcategory's period.
PATTERNS: dict[str, Callable[[NDArray, NDArray], NDArray]] = {
    "chequered": lambda u, v: np.tanh(4 * np.sin(u / 2) * np.sin(v / 2)),
    "dotted": lambda u, v: np.tanh(2 * (np.cos(u) + np.cos(v) - 0.8)),
    "grid": lambda u, v: np.tanh(4 * (np.maximum(np.cos(u), np.cos(v)) - 0.7)),
    "striped": lambda u, v: np.tanh(2 * np.sin(u)),
    "wavy": lambda u, v: np.sin(u + 1.2 * np.sin(v / 2)),
    "zigzagged": lambda u, v: np.tanh(2 * np.sin(u + np.arcsin(np.sin(v / 2)))),
}


def generate_textures() -> Path:
    """Return the demo dataset's directory in the cache, generating it on first use."""
    write_files = partial(write_textures, per_class=IMAGES_PER_CLASS)
    return get_cached_dataset("demo", f"demo-{VERSION}", write_files)


def write_textures(directory: Path, per_class: int, side: int = SIDE, seed: int = 0) -> None:
    """Write `per_class` PNGs of `side` × `side` pixels to `directory`/CLASS for each pattern."""
    rng = np.random.default_rng(seed)
    for name, pattern in PATTERNS.items():
        (directory / name).mkdir(parents=True)
        for index in range(per_class):
            subcategory = index % len(SUBCATEGORIES)
            image = _render_texture(pattern, *SUBCATEGORIES[subcategory], side, rng)
            path = directory / name / f"{name}_look{subcategory + 1}_{index:03}.png"
            path.write_bytes(cv2.imencode(".png", image)[1].tobytes())


def _render_texture(
    pattern: Callable[[NDArray, NDArray], NDArray],
    direction: float,
    period: float,
    side: int,
    rng: np.random.Generator,
) -> NDArray[np.uint8]:
    def sample_smooth_noise(knot_count: int) -> NDArray:
        coarse = rng.normal(size=(knot_count, knot_count))
        return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)

    y, x = np.mgrid[:side, :side] * (2 * np.pi / (period * rng.uniform(0.85, 1.15)))
    angle = np.radians(direction + rng.normal(0, 8))
    u = x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 4 * np.pi) + sample_smooth_noise(5)
    v = y * np.cos(angle) - x * np.sin(angle) + rng.uniform(0, 4 * np.pi) + sample_smooth_noise(5)
    intensity = rng.uniform(0.3, 1) * pattern(u, v) + 0.5 * sample_smooth_noise(side // 4)
    color = rng.uniform(90, 160, 3) + rng.uniform(30, 55, 3) * intensity[..., None]
    return (color + rng.normal(0, 4, color.shape)).clip(0, 255).astype(np.uint8)
