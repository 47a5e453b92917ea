"""BoVW, VLAD, LLC and the kernel codebook against VLFeat, scikit-learn and their definitions."""

import numpy as np
import pytest
import torch
from helpers import FIXTURE_DIRECTORY, write_grains
from sklearn.decomposition import PCA

import subcat_torch
from subcat_torch import InputError
from subcat_torch.config.compose import list_preset_names
from subcat_torch.features.codebook_encoders import (
    BagOfWords,
    KernelCodebook,
    LocalityCoding,
    Vlad,
    Vocabulary,
)

VLFEAT = dict(np.load(FIXTURE_DIRECTORY / "vlfeat.npz"))
POINTS, WORDS, RADIUS = VLFEAT["points"], VLFEAT["means"], 6.0
ENCODERS = {
    "bovw": lambda vocabulary: BagOfWords(vocabulary, True),
    "vlad": lambda vocabulary: Vlad(vocabulary, True),
    "llc": lambda vocabulary: LocalityCoding(vocabulary, False, 5),
    "kcb": lambda vocabulary: KernelCodebook(vocabulary, False, 5),
}
DESCRIPTORS = [name for name in list_preset_names("descriptor") if name != "sift_2014"]


def encode_points(kind, device):
    origin = WORDS.mean(0)
    vocabulary = Vocabulary(*map(torch.as_tensor, (WORDS - origin, np.float32(RADIUS), origin)))
    return ENCODERS[kind](vocabulary).to(device)(torch.as_tensor(POINTS, device=device)).cpu()


def find_nearest_words(x):
    return np.argsort(np.linalg.norm(WORDS - x, axis=1))[:5]


def build_small_classifier(kind, descriptor):
    sizes = {"codebook": {"components": 8, "samples_per_component": 100}}
    sizes |= {} if kind == "ifv" else {f"features.{kind}.words": 24}
    return subcat_torch.TextureClassifier(
        features=kind, descriptor=descriptor, classifier="svm", orientations=1, **sizes
    )


def test_bag_of_words_counts_vlfeat_assignments(device):
    counts = np.bincount(VLFEAT["nearest"], minlength=10)
    np.testing.assert_allclose(encode_points("bovw", device), (counts / 300) ** 0.5, 1e-6)


def test_vlad_matches_vlfeat(device):
    np.testing.assert_allclose(encode_points("vlad", device), VLFEAT["vlad"], atol=1e-4)


def test_llc_matches_definition(device):
    pooled = np.zeros(len(WORDS))
    for x in POINTS.astype(float):
        indices = find_nearest_words(x)
        gram = (WORDS[indices] - x) @ (WORDS[indices] - x).T
        code = np.linalg.solve(gram + 1e-4 * np.trace(gram) * np.eye(5), np.ones(5))
        pooled[indices] = np.maximum(pooled[indices], code / code.sum())
    expected = pooled / np.linalg.norm(pooled)
    np.testing.assert_allclose(encode_points("llc", device), expected, atol=1e-5)


def test_kernel_codebook_matches_definition(device):
    pooled = np.zeros(len(WORDS))
    for x in POINTS.astype(float):
        indices = find_nearest_words(x)
        kernel = np.exp(-np.square(WORDS[indices] - x).sum(1) / (2 * (0.25 * RADIUS) ** 2))
        pooled[indices] += kernel / kernel.sum()
    expected = pooled / np.linalg.norm(pooled)
    np.testing.assert_allclose(encode_points("kcb", device), expected, atol=1e-5)


def test_whitening_matches_sklearn_pca_with_floor():
    points = torch.tensor(POINTS).double()
    actual, pca = Vocabulary.fit(points, 4, 8, 1, 0).transform(points), PCA(8).fit(points)
    expected = pca.transform(points)
    expected /= np.sqrt(pca.explained_variance_ + 0.01 * pca.explained_variance_[0])
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(actual.abs(), abs(expected), atol=1e-8)


@pytest.mark.parametrize("kind", ENCODERS)
def test_encoder_handles_descriptors_equal_to_words(kind):
    points = torch.eye(3).repeat(9, 1)
    vector = ENCODERS[kind](Vocabulary.fit(points, 4, None, 2, 0))(points)
    # All of VLAD's residuals are zero, up to rounding.
    assert float(vector.norm()) in [pytest.approx(1), *([0] if kind == "vlad" else [])]


@pytest.mark.parametrize("kind", ["vlad", "llc", "kcb"])
def test_encoder_passes_gradcheck(kind):
    points = torch.tensor(POINTS[:, :6]).double()
    encoder = ENCODERS[kind](Vocabulary.fit(points, 6, 5))
    assert torch.autograd.gradcheck(encoder, points[:8].clone().requires_grad_())


def test_vlad_gradient_is_bounded_on_flat_regions():
    points = torch.cat([torch.full((50, 20), 30.0), torch.tensor(POINTS)])
    encoder = Vlad(Vocabulary.fit(points, 40), root=True)
    encoder.words[0] = points[0] - encoder.origin
    encoder(points.requires_grad_()).sum().backward()
    assert 0 < points.grad.abs().max() < 10


def test_vocabulary_rejects_more_words_than_descriptors():
    with pytest.raises(InputError, match="3 descriptors, got 4"):
        Vocabulary.fit(torch.eye(3), 4)


@pytest.mark.parametrize(
    ("kind", "descriptor"),
    [("ifv", name) for name in DESCRIPTORS] + list(zip(2 * [*ENCODERS], DESCRIPTORS, strict=True)),
)
def test_classifier_fits_and_reloads_with_every_descriptor(kind, descriptor, tmp_path):
    counts = {"a": 5, "b": 5}
    paths = write_grains(tmp_path / "train", counts)
    model = build_small_classifier(kind, descriptor)
    model.fit(paths, [path.parent.name for path in paths])
    model.save(tmp_path / "model")
    test_paths = write_grains(tmp_path / "test", counts, first_seed=9)
    loaded = subcat_torch.TextureClassifier.load(tmp_path / "model")
    probabilities = loaded.predict_proba(test_paths)
    np.testing.assert_array_equal(probabilities, model.predict_proba(test_paths))
    if descriptor not in ("mr8", "lbp"):  # rotation invariant, and the classes differ by rotation
        assert probabilities.argmax(1).tolist() == [0] * 5 + [1] * 5


def test_classifier_rejects_too_many_words(labeled_images):
    paths, labels = labeled_images
    with pytest.raises(InputError, match="too few for words=10000"):
        subcat_torch.TextureClassifier(features="llc").fit(paths[10:14], labels[10:14])
