"""orientations=auto adds rotated copies, except in classes that their direction defines."""

import cv2
import numpy as np
import pytest
import torch
from helpers import SMALL_CODEBOOK, save_image
from sklearn.metrics.pairwise import rbf_kernel

from subcat_torch import TextureClassifier
from subcat_torch.heads.kernels import Kernel
from subcat_torch.heads.rotations import assess_copies
from subcat_torch.pipeline import rotations
from subcat_torch.pipeline.rotations import sample_rotations

# The Gaussian filter's deviations along x and y.
SIGMAS = {"horizontal": (6, 0.7), "vertical": (0.7, 6), "fine": (0.6, 0.6), "coarse": (3, 3)}
SIGMAS["broad_vertical"] = (1.6, 7)


def write_textures(directory, counts, seed, quarter_turns=0):
    random, paths, labels = np.random.default_rng(seed), [], []
    for label, count in counts.items():
        for index in range(count):
            sigma_x, sigma_y = SIGMAS[label]
            noise = cv2.GaussianBlur(random.normal(size=(64, 64)), (0, 0), sigma_x, sigmaY=sigma_y)
            pixels = np.rot90(
                (128 + 30 * noise / noise.std()).clip(0, 255).astype(np.uint8), quarter_turns
            )
            paths.append(save_image(directory / f"{seed}_{label}_{index}.png", pixels))
            labels.append(label)
    return paths, labels


def fit_model(paths, labels, groups=None):
    settings = {"features": "ifv", "codebook": SMALL_CODEBOOK}
    return TextureClassifier(**settings).fit(paths, labels, groups)


def get_rotated_classes(model):
    return set(model.classes_[model.model_.training_labels[model.model_.upright_count :]])


@pytest.mark.parametrize("quarter_turns", [1, 3])
def test_rotated_images_keep_their_class(tmp_path, quarter_turns):
    counts = {"horizontal": 8, "broad_vertical": 8, "coarse": 8}
    model = fit_model(*write_textures(tmp_path, counts, seed=0))
    paths, expected = write_textures(tmp_path, counts, seed=1, quarter_turns=quarter_turns)
    assert get_rotated_classes(model) == set(counts)
    assert model.predict(paths).tolist() == expected


@pytest.mark.parametrize(
    ("horizontal_count", "vertical_count"), [(1, 1), (2, 2), (3, 3), (8, 8), (30, 4), (8, 1)]
)
@pytest.mark.parametrize("has_one_specimen", [False, True])
def test_classes_that_differ_only_in_direction_get_no_copies(
    tmp_path, horizontal_count, vertical_count, has_one_specimen
):
    counts = {"horizontal": horizontal_count, "vertical": vertical_count, "fine": 5}
    paths, labels = write_textures(tmp_path, counts, seed=0)
    model = fit_model(paths, labels, labels if has_one_specimen else None)
    paths, expected = write_textures(tmp_path, dict.fromkeys(counts, 5), seed=1)
    assert get_rotated_classes(model) == {"fine"}
    assert model.predict(paths).tolist() == expected


@pytest.mark.parametrize(("counts", "seed"), [((3, 3), 5), ((3, 8), 4), ((4, 4), 7), ((5, 5), 4)])
def test_small_directional_classes_get_no_copies(tmp_path, counts, seed):
    """With these seeds, the held-out predictions alone miss the collision."""
    counts = {"horizontal": counts[0], "vertical": counts[1], "fine": 5}
    assert get_rotated_classes(fit_model(*write_textures(tmp_path, counts, seed))) == {"fine"}


@pytest.mark.parametrize("seed", range(0, 8, 2))
def test_copies_do_not_take_a_rare_direction_from_another_class(tmp_path, seed):
    paths, kinds = write_textures(tmp_path, {"fine": 51, "horizontal": 9, "vertical": 12}, seed)
    model = fit_model(paths, ["bad" if kind == "vertical" else "good" for kind in kinds])
    paths, _ = write_textures(tmp_path, {"horizontal": 10}, seed + 1)
    assert model.predict(paths).tolist() == ["good"] * 10


@pytest.mark.parametrize(("shift", "expected"), [(0, 0.8), (6, 0.8 / 2**8)])
def test_copies_count_less_if_rotation_does_not_matter(shift, expected):
    """With a `shift`, the copies of class 0 lie beyond class 1."""
    labels = np.tile([0, 1], 12)
    points = np.c_[3.0 * labels, np.random.default_rng(0).normal(0, 0.1, 24)]
    points[12::2, 0] += shift
    gram = torch.from_numpy(rbf_kernel(points, gamma=0.2))
    is_directional, ridge = assess_copies(gram, labels, np.arange(24) % 12, 12)
    assert not is_directional.any() and ridge == pytest.approx(expected)


def test_sample_is_bounded_and_independent_of_order(monkeypatch):
    random = np.random.default_rng(0)
    labels = np.repeat(list("abcd"), [2, 3, 60, 300])
    hashes = random.integers(256, size=(len(labels), 128), dtype=np.uint8)
    quarter_turns, order = sample_rotations(labels, hashes), random.permutation(len(labels))
    limit = rotations.COPIES_PER_CLASS
    assert [np.count_nonzero(quarter_turns[labels == c]) for c in "abcd"] == [0, 3, limit, limit]
    assert set(quarter_turns) == {0, 1, 3}
    np.testing.assert_array_equal(
        sample_rotations(labels[order], hashes[order]), quarter_turns[order]
    )
    monkeypatch.setattr(rotations, "MAX_COPIES", 12)
    assert np.count_nonzero(sample_rotations(labels, hashes)) == 3 * 3


@pytest.mark.parametrize(("landmarks", "fit_count"), [(None, 1), (32, 2)])
def test_exact_fit_shares_its_gram_matrix_with_the_check(
    tmp_path, monkeypatch, landmarks, fit_count
):
    """With 32 landmarks, the 42 candidates exceed them and the 26 selected rows do not."""
    calls, fit = [], Kernel.fit
    monkeypatch.setattr(Kernel, "fit", lambda *arguments: calls.append(1) or fit(*arguments))
    paths, labels = write_textures(tmp_path, {"horizontal": 8, "vertical": 8, "fine": 5}, seed=0)
    model = TextureClassifier(
        features="ifv", codebook=SMALL_CODEBOOK, classifier={"landmarks": landmarks}
    ).fit(paths, labels)
    assert (len(calls), get_rotated_classes(model)) == (fit_count, {"fine"})
    kernel, gram = model.model_.classifier.kernel, model.model_.classifier.head.within.gram
    expected = kernel(kernel.vectors)["all"][0].float()
    torch.testing.assert_close(gram.triu(1), expected.triu(1))
