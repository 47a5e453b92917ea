import csv
import io
import re
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from subcat_torch.config.compose import CONFIG_DIRECTORY
from subcat_torch.config.dataset import DatasetSettings

ROOT = Path(__file__).resolve().parents[2]
FIXTURE_DIRECTORY = ROOT / "tests" / "fixtures"
SMALL_CODEBOOK = {"components": 8, "dimensions": 16, "samples_per_component": 200}
CLASSIC = ["--preset=classic", "--set=codebook.components=32", "--set=codebook.dimensions=32"]


def build_network_options(weights):
    return [
        "--preset=fast",
        "--backbone=resnet10t",
        f"--weights={weights}",
        "--set=backbone.size=32",
    ]


def generate_grain(kind, seed, side=48):
    """Gray noise, blurred along a direction that `kind` selects. Each seed gives other noise."""
    noise = np.random.default_rng([kind, seed]).normal(size=(2 * side, 2 * side))
    rotation = cv2.getRotationMatrix2D((side, side), kind * 61.0, 1)
    rotated = cv2.warpAffine(cv2.GaussianBlur(noise, (0, 0), 4, sigmaY=0.8), rotation, noise.shape)
    center = rotated[side // 2 :, side // 2 :][:side, :side]
    return (128 + 35 * center / center.std()).clip(0, 255).astype(np.uint8)


def save_image(path, pixels):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), pixels)[1])
    return path


def write_grains(directory, counts, first_seed=0):
    """Write one directory per name in `counts`, of easily separable classes."""
    return [
        save_image(Path(directory) / name / f"{seed}.png", generate_grain(kind, seed))
        for kind, (name, count) in enumerate(counts.items())
        for seed in range(first_seed, first_seed + count)
    ]


def parse_csv_rows(result):
    return list(csv.DictReader(io.StringIO(result.out)))


def parse_accuracy(result):
    """Return the accuracy that `subcat fit` printed, and its interval."""
    match = re.search(r"accuracy ([\d.]+)% \(95% interval ([\d.]+) to ([\d.]+)\)", result.out)
    return tuple(map(float, match.groups()))


def compute_cosine(a, b):
    a, b = (torch.as_tensor(v).double().cpu().flatten() for v in (a, b))
    return float(a @ b / (a.norm() * b.norm()))


def load_dataset_settings(name, **overrides):
    values = OmegaConf.to_container(OmegaConf.load(CONFIG_DIRECTORY / "dataset" / f"{name}.yaml"))
    return DatasetSettings.parse(values | overrides)


def write_fixed_weights(path):
    """Write weights for timm's test_resnet from a formula, independent of library versions."""
    state = timm.create_model("test_resnet").state_dict()
    for name, value in state.items():
        if value.ndim > 1:
            wave = (torch.arange(value.numel()).double() ** 2 % 1009).sin()
            state[name] = (wave.view_as(value) * 2 / value[0].numel() ** 0.5).float()
        elif name.endswith("weight"):
            value.fill_(1)
    save_file(state, path)
    return path
