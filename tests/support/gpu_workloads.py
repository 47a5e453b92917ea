"""Full-size inputs with arbitrary values, for a simulated GPU that tracks only shapes."""

import numpy as np
import torch

from subcat_torch.config.compose import compose_settings
from subcat_torch.model.factory import build_extractor, build_local_model
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.utils.runtime import Runtime

SONG_OVERRIDES = {"experiment": "song2015"}
DOWNSCALING_OVERRIDES = SONG_OVERRIDES | {
    "descriptor": {"scales": [2 ** (-i / 3) for i in range(5)]}
}
CODEBOOK_SHAPES = {
    "weights": (256,),
    "means": (256, 64),
    "variances": (256, 64),
    "pca_mean": (128,),
    "pca_basis": (128, 64),
}


def allocate_images(sizes):
    """Return a host batch of uninitialized images, in the decoders' memory layout."""
    return ImageBatch([torch.empty(*size, 3, dtype=torch.uint8).permute(2, 0, 1) for size in sizes])


def sample_dtd_sizes(count):
    return np.random.default_rng(0).integers(300, 641, (count, 2)).tolist()


def build_fisher_extractors(overrides, device, codebook_count=1):
    """Return extractors that share one descriptor."""
    feature, runtime = compose_settings(overrides).features["ifv"], Runtime(device)
    state = {name: torch.ones(shape) for name, shape in CODEBOOK_SHAPES.items()}
    descriptor = build_local_model(feature, runtime, {})
    return [build_extractor(feature, descriptor, state, runtime) for _ in range(codebook_count)]
