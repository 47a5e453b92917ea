"""Selection of the fusion weight on held-out training folds."""

import numpy as np
import pytest
import torch
from head_helpers import (
    build_classifier_settings,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
)

from subcat_torch import InputError, SubcategoryClassifier, TextureClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.calibration import select_fusion_weight
from subcat_torch.heads.subcategory import SubcategoryFusionHead

CANDIDATES = (0, 0.25, 0.5, 1)


def select_weight(outcomes, labels=None, groups=None, balanced=False, device="cpu"):
    """Each outcome is the label's margin under the multiclass SVM, and under the term."""
    margins = torch.tensor(outcomes, device=device).double()
    labels = np.zeros(len(margins), int) if labels is None else np.array(labels)
    groups = np.arange(len(margins)) if groups is None else np.array(groups)
    one_hot = torch.tensor(np.eye(2)[labels], device=device)
    scores, terms = (column[:, None] * one_hot for column in margins.T)
    return select_fusion_weight(CANDIDATES, scores, terms, labels, groups, balanced)


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([(0.1, -1)] * 5, 0),
        ([(1, 1)] * 5, 0),
        ([(-0.4, 1)] * 5, 0.5),
        ([(-0.1, 1)] * 5 + [(0.4, -1)] * 9, 0.25),
        ([(-0.1, 1)] * 6 + [(0.1, -1)] * 5, 0),
    ],
    ids=["harmful", "tie", "smallest_sufficient", "harmful_when_large", "within_standard_error"],
)
def test_selection_returns_the_expected_weight(outcomes, expected, device):
    assert select_weight(outcomes, device=device) == expected


def test_selection_ignores_a_gain_in_one_group():
    assert select_weight([(-0.1, 1)] * 8, groups=[0] * 8) == 0
    assert select_weight([(-0.1, 1)] * 8, groups=[0, 1] * 4) == 0.25


def test_balanced_selection_protects_a_rare_class():
    outcomes, labels = [(-0.1, 1)] * 10 + [(1, 0)] * 30 + [(0.1, -1)] * 2, [0] * 40 + [1] * 2
    assert select_weight(outcomes, labels) == 0.25
    assert select_weight(outcomes, labels, balanced=True) == 0


def generate_anisotropic_vectors(seed):
    """Classes differ along low-variance axes, so nearest neighbors are mostly of other classes."""
    random, labels = np.random.default_rng(seed), np.arange(900) % 6
    x = np.c_[
        np.eye(6)[labels] + 0.3 * random.normal(size=(900, 6)), random.normal(0, 3, (900, 30))
    ]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return x[:300], labels[:300], x[300:], labels[300:]


def measure_accuracy(data, **changes):
    x, labels, queries, expected = data
    scores = predict_arrays(
        fit_classifier(x, labels, build_classifier_settings(**changes)), queries
    )
    return (scores.probabilities.argmax(1) == expected).mean()


@pytest.mark.parametrize("seed", range(3))
def test_selection_avoids_the_loss_of_a_fixed_weight(seed):
    data = generate_anisotropic_vectors(seed)
    unfused, fixed, selected = (
        measure_accuracy(data, multiclass="least_squares", C=10, term=term)
        for term in (0, 1, CANDIDATES)
    )
    assert fixed < unfused - 0.02
    assert selected >= unfused - 0.005


@pytest.mark.parametrize("seed", range(3))
def test_selection_keeps_the_gain_on_multimodal_classes(seed):
    data = generate_clustered_vectors(
        [100] * 6, seed, mode_count=4, dimensions=6, noise=0.7, test_count=100
    )
    assert measure_accuracy(data, term=CANDIDATES) > measure_accuracy(data, term=0) + 0.03


def test_selected_weight_equals_the_same_fixed_weight_and_is_restored():
    x, labels, queries, _ = generate_clustered_vectors(
        [100] * 6, mode_count=4, dimensions=6, noise=0.7
    )
    settings = build_classifier_settings(term=CANDIDATES)
    classifier = fit_classifier(x, labels, settings)
    assert classifier.fusion_weight > 0
    fixed = fit_classifier(x, labels, build_classifier_settings(term=classifier.fusion_weight))
    torch.testing.assert_close(fixed.state_dict(), classifier.state_dict(), rtol=0, atol=0)
    restored = SubcategoryFusionHead.from_state_dict(classifier.head.state_dict(), settings, 6)
    assert restored.get_fusion_weight() == classifier.fusion_weight
    np.testing.assert_equal(predict_arrays(fixed, queries), predict_arrays(classifier, queries))
    assert SubcategoryClassifier().fit(x, labels).term_ == classifier.fusion_weight


def test_selection_returns_the_first_candidate_with_one_group_per_class():
    x, labels, *_ = generate_clustered_vectors([30] * 3)
    assert (
        fit_classifier(
            x, labels, build_classifier_settings(term=[0.5, 0]), groups=labels
        ).fusion_weight
        == 0.5
    )


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, CANDIDATES),
        *(({"experiment": name}, CANDIDATES) for name in ("fast", "classic", "best")),
        ({"experiment": "song2015"}, (1,)),
        ({"experiment": "cimpoi2014", "classifier": "subcategory"}, (1,)),
        ({"fusion.term": 0.25}, (0.25,)),
    ],
)
def test_weight_is_fixed_only_by_paper_presets_and_overrides(overrides, expected):
    assert compose_settings(overrides).classifier.term_candidates == expected


@pytest.mark.parametrize("term", [-1, [], [0, -1], "auto"])
def test_invalid_term_is_rejected(term):
    with pytest.raises(InputError, match=r"term=.*at least 0, or a list"):
        TextureClassifier(fusion={"term": term})
