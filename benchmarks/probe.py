"""The baseline: DINOv2-S's class token at 224 px, from a timm loop, and logistic regression.

probe.py fit DIRECTORY MODEL, or probe.py predict MODEL PATH
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

NETWORK, SIZE = "vit_small_patch14_dinov2.lvd142m", 224


def load_network():
    return timm.create_model(NETWORK, pretrained=True, num_classes=0, img_size=SIZE).eval()


def embed_images(paths, network=None):
    network = network or load_network()
    data = timm.data.resolve_model_data_config(network) | {"input_size": (3, SIZE, SIZE)}
    transform = timm.data.create_transform(**data)

    def read_batch(batch):
        return torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])

    with torch.inference_mode():
        batches = torch.utils.data.DataLoader(paths, batch_size=16, collate_fn=read_batch)
        return np.concatenate([network(batch).numpy() for batch in batches])


def list_images(path):
    return [path] if path.is_file() else sorted(path.rglob("*.jpg"))


def fit_probe(directory, model_path):
    paths = list_images(directory)
    x, y = embed_images(paths), [path.parent.name for path in paths]
    probe = LogisticRegression(max_iter=1000)
    accuracy = cross_val_score(probe, x, y, scoring="balanced_accuracy").mean()
    print(f"Held-out accuracy {accuracy:.1%}")
    model_path.write_bytes(pickle.dumps(probe.fit(x, y)))


def print_predictions(model_path, path):
    print(*pickle.loads(model_path.read_bytes()).predict(embed_images(list_images(path))), sep="\n")


if __name__ == "__main__":
    {"fit": fit_probe, "predict": print_predictions}[sys.argv[1]](*map(Path, sys.argv[2:]))
