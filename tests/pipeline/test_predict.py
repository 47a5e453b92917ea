"""The stream of predictions."""

import numpy as np
import torch
from helpers import SMALL_CODEBOOK, generate_grain

from subcat_torch import TextureClassifier
from subcat_torch.model.texture_model import TextureModel


def test_small_images_share_batches_and_keep_their_vectors(monkeypatch):
    images = [generate_grain(seed % 3, seed)[: 40 - 7 * (seed % 5 == 0)] for seed in range(45)]
    classifier = TextureClassifier(features=["ifv", "lbp"], codebook=SMALL_CODEBOOK, device="cpu")
    classifier.fit(images[:9], [0, 1, 2] * 3)
    expected = np.concatenate([classifier.embed([image]) for image in images])
    sizes, encode = [], TextureModel.encode
    monkeypatch.setattr(
        TextureModel, "encode", lambda self, batch: sizes.append(len(batch)) or encode(self, batch)
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    np.testing.assert_allclose(classifier.embed(images), expected, atol=1e-5, rtol=1e-3)
    assert max(sizes) == 8
