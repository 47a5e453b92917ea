"""SubcategoryClassifier, the scikit-learn estimator."""

import numpy as np
import pytest
import torch
from head_helpers import (
    build_classifier_settings,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
)
from sklearn.datasets import load_wine
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from subcat_torch import InputError, SubcategoryClassifier


@parametrize_with_checks([SubcategoryClassifier()])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_estimator_works_in_a_pipeline_under_grid_search():
    pipeline = make_pipeline(StandardScaler(), SubcategoryClassifier())
    grid = {
        "subcategoryclassifier__C": np.logspace(-1, 1, 2),
        "subcategoryclassifier__beta": [0, 1],
    }
    search = GridSearchCV(pipeline, grid, cv=3, scoring="neg_log_loss", error_score="raise")
    assert search.fit(*load_wine(return_X_y=True)).best_score_ > -0.2


def test_estimator_matches_vector_classifier_on_unit_vectors():
    x, y, queries, _ = generate_clustered_vectors([45, 30, 12])
    estimator = SubcategoryClassifier().fit(x, y)
    classifier = fit_classifier(x, y, build_classifier_settings(term=[0, 0.25, 0.5, 1]))
    assert estimator.classifier_.head.settings == classifier.head.settings
    assert estimator.term_ == classifier.fusion_weight
    expected = predict_arrays(classifier, queries).probabilities
    np.testing.assert_allclose(estimator.predict_proba(queries), expected, atol=1e-12)
    assert [len(set(estimator.subcategories_[y == label])) for label in range(3)] == [2, 1, 1]


def test_estimator_is_invariant_to_scale_and_translation():
    x, y, queries, _ = generate_clustered_vectors([30, 30])
    small, large = (
        SubcategoryClassifier().fit(a * x + b, y).predict_proba(a * queries + b)
        for a, b in ((1e-4, 0), (300, 1e4))
    )
    np.testing.assert_allclose(small, large, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_estimator_accepts_tensors(device, dtype):
    x, y, queries, test_labels = generate_clustered_vectors([30, 30], noise=0.4)
    x, queries = (
        torch.tensor(v, device=device, dtype=dtype).requires_grad_() for v in (x, queries)
    )
    estimator = SubcategoryClassifier().fit(x, torch.tensor(y), groups=torch.arange(60) // 2)
    assert estimator.classifier_.kernel.device.type == device
    assert estimator.predict(queries).tolist() == test_labels.tolist()


def test_estimator_names_an_invalid_parameter():
    with pytest.raises(InputError, match="beta=2"):
        SubcategoryClassifier(beta=2).fit(*generate_clustered_vectors([3, 3])[:2])


def test_estimator_with_landmarks_matches_vector_classifier():
    x, y, queries, _ = generate_clustered_vectors([45, 30, 12])
    estimator = SubcategoryClassifier(landmarks=40, term=1).fit(x, y)
    classifier = fit_classifier(x, y, build_classifier_settings(landmarks=40))
    expected = predict_arrays(classifier, queries).probabilities
    np.testing.assert_allclose(estimator.predict_proba(queries), expected, atol=1e-12)
    assert len(estimator.classifier_.landmark_indices) == 40
    assert len(estimator.subcategories_) == len(y)
