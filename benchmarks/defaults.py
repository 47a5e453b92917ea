"""Accuracy on small defects, fine texture and rotated parts, in generated images.

defaults.py EXPERIMENT... [--preset NAME]. It uses only the public API, so it runs on any release.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import probe
from sklearn.linear_model import LogisticRegression

from subcat_torch import TextureClassifier

RANDOM = np.random.default_rng(0)
# The Gaussian filters' deviations along x and y. A quarter turn maps no class to another.
GRAINS = [(5, 0.8), (1.6, 7), (3, 1.5), (1, 2), (2.2, 2.2), (9, 2.5)]


def generate_noise(shape, sigma_x, sigma_y):
    noise = cv2.GaussianBlur(RANDOM.normal(size=shape), (0, 0), sigma_x, sigmaY=sigma_y)
    return noise / noise.std()


def generate_part(aspect, is_scratched, at_end=False):
    """Return a surface 160 pixels high, of random brightness. A scratch is 24 × 2 pixels."""
    shape = 160, round(160 * aspect)
    pixels = RANDOM.uniform(100, 140) + RANDOM.uniform(8, 12) * generate_noise(shape, 2, 2)
    if is_scratched:
        x = RANDOM.choice([8, shape[1] - 9]) if at_end else RANDOM.integers(12, shape[1] - 12)
        y, slant = RANDOM.integers(12, 148), RANDOM.integers(-6, 7)
        cv2.line(pixels, (int(x - slant), int(y - 12)), (int(x + slant), int(y + 12)), 220, 2)
    return pixels


def generate_weave(shape, period):
    y, x = np.ogrid[: shape[0], : shape[1]]
    illumination = cv2.resize(
        RANDOM.normal(128, 15, (24, 32)), shape[::-1], interpolation=cv2.INTER_CUBIC
    )
    return illumination + 35 * np.sin(2 * np.pi * x / period) * np.sin(2 * np.pi * y / period)


def generate_grain(sigmas, quarter_turns=0):
    sigmas = np.multiply(sigmas, RANDOM.uniform(0.85, 1.15))
    pixels = RANDOM.uniform(90, 160) + RANDOM.uniform(15, 30) * generate_noise((200, 200), *sigmas)
    return np.rot90(pixels, quarter_turns)


def write_classes(directory, generators, count):
    """Return the paths and labels of `count` images from each generator."""
    directory = Path(tempfile.mkdtemp(dir=directory))
    labels = np.arange(len(generators)).repeat(count)
    paths = [directory / f"{index}.jpg" for index in range(len(labels))]
    for path, label in zip(paths, labels, strict=True):
        cv2.imwrite(str(path), generators[label]().clip(0, 255).astype(np.uint8))
    return paths, labels


def format_accuracy(model, paths, labels):
    return f"{100 * np.mean(model.predict(paths) == labels):.0f}%"


def run_defects(write_dataset, model):
    for aspect in (4 / 3, 4, 16):
        intact, scratched = (partial(generate_part, aspect, flag) for flag in (False, True))
        model.fit(*write_dataset([intact, scratched], 10))
        test = write_dataset([intact, partial(scratched, at_end=True)], 10)
        print(f"Scratch at one end, aspect {aspect:.2f}: {format_accuracy(model, *test)}")


def run_fine_texture(write_dataset, model):
    for shape, periods in (((3000, 4000), (5, 8)), ((768, 1024), (3, 4))):
        generators = [partial(generate_weave, shape, period) for period in periods]
        model.fit(*write_dataset(generators, 6))
        print(
            f"Periods {periods} in {shape}: {format_accuracy(model, *write_dataset(generators, 8))}"
        )


def run_rotations(write_dataset, model):
    for title, grains in (("Six grains", GRAINS), ("Direction alone", [(5, 0.8), (0.8, 5)])):
        train = write_dataset([partial(generate_grain, sigmas) for sigmas in grains], 20)
        model.fit(*train)
        linear = LogisticRegression(max_iter=1000).fit(probe.embed_images(train[0]), train[1])
        for quarter_turns in (0, 1) if grains is GRAINS else (0,):
            paths, labels = write_dataset(
                [partial(generate_grain, s, quarter_turns) for s in grains], 10
            )
            subcat_accuracy = format_accuracy(model, paths, labels)
            probe_accuracy = format_accuracy(linear, probe.embed_images(paths), labels)
            print(
                f"{title}, {quarter_turns} quarter turns: {subcat_accuracy}; probe {probe_accuracy}"
            )


EXPERIMENTS = {"defects": run_defects, "fine_texture": run_fine_texture, "rotations": run_rotations}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=EXPERIMENTS)
    parser.add_argument("--preset", default="default")
    arguments = parser.parse_args()
    settings = {} if arguments.preset == "default" else {"experiment": arguments.preset}
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.experiments:
            RANDOM = np.random.default_rng(0)
            EXPERIMENTS[name](partial(write_classes, directory), TextureClassifier(**settings))
