"""Time files to vectors: the backbone against a plain timm loop, and two cores against one."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import cv2
import probe
import torch
from common import create_records, fit_extractors
from generated_files import write_jpegs

from subcat_torch.config.compose import compose_settings
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime

RUNTIME = Runtime.from_device("cpu")
SIZES = {"72 px": (72, 72), "200 px": (200, 200), "640 px": (480, 640), "12 MP": (3000, 4000)}
# Image counts that take a few seconds: for the backbone, and for Fisher vectors.
COUNTS = {"72 px": (32, 800), "200 px": (32, 320), "640 px": (32, 64), "12 MP": (24, 24)}


def fit_extractor(overrides, paths):
    """Return the only extractor of these settings, and their `max_pixels`."""
    settings = compose_settings(overrides)
    (extractor,) = fit_extractors(settings, paths, RUNTIME).values()
    return extractor, settings.max_pixels


def measure_extraction(extractor, max_pixels, paths, thread_count=2):
    """Return the seconds per image, including the write to an empty cache, and the vectors."""
    torch.set_num_threads(thread_count)
    cv2.setNumThreads(thread_count)
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, SUBCAT_CACHE=cache):
        with VectorStore(RUNTIME) as store:
            store.get_key(extractor)  # hashes the weights, which a run does only once
            start = time.perf_counter()
            vectors = store.get({"x": extractor}, create_records(paths, max_pixels))["x"]
        seconds = time.perf_counter() - start
    return seconds / len(paths), vectors.float()


def compare_with_timm(files):
    network = probe.load_network()
    backbone = {"size": probe.SIZE, "pooling": "network"}
    extractors = {
        precision: fit_extractor(
            {"features": "deep", "backbone": backbone | {"precision": precision}},
            files["72 px"][:2],
        )
        for precision in ("mixed", "full")
    }
    for extractor in extractors.values():
        measure_extraction(*extractor, files["72 px"][:2])
    probe.embed_images(files["72 px"][:2], network)
    for name, paths in files.items():
        paths, start = paths[: COUNTS[name][0]], time.perf_counter()
        expected = torch.from_numpy(probe.embed_images(paths, network))
        timm_seconds = (time.perf_counter() - start) / len(paths)
        for precision, extractor in extractors.items():
            seconds, vectors = measure_extraction(*extractor, paths)
            cosine = float(torch.cosine_similarity(vectors, expected).min())
            print(
                f"Backbone, {name}, {precision}: {1000 * seconds:.0f} ms,"
                f" timm {1000 * timm_seconds:.0f} ms, {timm_seconds / seconds:.2f}x (target 1.2x),"
                f" cosine {cosine:.4f}",
                flush=True,
            )
            # subcat resizes an image above max_pixels twice.
            assert cosine > (0.9 if name == "12 MP" else 0.99)


def compare_core_counts(files):
    kinds = {"backbone": {"experiment": "fast"}, "Fisher vectors": {"features": "ifv"}}
    for column, (kind, overrides) in enumerate(kinds.items()):
        extractor = fit_extractor(overrides, files["640 px"][:16])
        measure_extraction(*extractor, files["72 px"][:2])
        for name, paths in files.items():
            paths = paths[: COUNTS[name][column]]
            results = [measure_extraction(*extractor, paths, count) for count in (1, 2) * 3]
            times, vectors = zip(*results, strict=True)
            serial, parallel = min(times[::2]), min(times[1::2])
            print(
                f"Two cores, {kind}, {name}: {1000 * parallel:.1f} ms,"
                f" one core {1000 * serial:.1f} ms, {serial / parallel:.2f}x (target 1.8x)",
                flush=True,
            )
            assert torch.equal(*vectors[:2])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["timm", "cores"])
    selected_part = parser.parse_args().only
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SUBCAT_CACHE"], files = str(Path(directory, "cache")), {}
        for name, size in SIZES.items():
            count = max(COUNTS[name])
            files[name] = [Path(directory, name, f"{n}.jpg") for n in range(count)]
            write_jpegs(files[name], [size] * count, [n % 47 for n in range(count)])
        torch.set_num_threads(2)
        if selected_part != "cores":
            compare_with_timm(files)
        if selected_part != "timm":
            compare_core_counts(files)
