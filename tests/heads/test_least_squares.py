"""The default multiclass SVM, against scikit-learn's kernel ridge regression."""

import numpy as np
import torch
from head_helpers import (
    build_classifier_settings,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
)
from sklearn.kernel_ridge import KernelRidge

from subcat_torch.heads.least_squares import LeastSquares


def test_least_squares_matches_kernel_ridge_with_and_without_each_fold(device):
    x, y, queries, _ = generate_clustered_vectors([12, 7, 10])
    folds, label_mask = np.arange(len(y)) % 3 - 1, np.eye(3)[y]
    system = LeastSquares(
        *(torch.tensor(v, device=device) for v in (x @ x.T, label_mask)), 4.0, None
    )
    svms = system.build_svms()
    fold_svms = [system.build_svms(torch.tensor(folds == n, device=device)) for n in (0, 1)]
    cross = torch.tensor(queries @ x.T, device=device)
    for actual, is_train in zip(
        [svms, *fold_svms], [folds > -2, folds != 0, folds != 1], strict=True
    ):
        ridge = KernelRidge(0.25, kernel="precomputed").fit(
            x[is_train] @ x[is_train].T + 1, label_mask[is_train]
        )
        expected = ridge.predict(queries @ x[is_train].T + 1)
        np.testing.assert_allclose(actual(cross).cpu(), expected, atol=1e-10)


def test_left_out_logits_match_a_fit_without_the_group(device):
    x, y, _, _ = generate_clustered_vectors([12, 7, 10])
    gram, label_mask = (torch.tensor(v, device=device) for v in (x @ x.T, np.eye(3)[y]))
    system = LeastSquares(gram, label_mask, 10, gram.new_tensor(0.3))
    groups = np.random.default_rng(0).integers(14, size=len(y))
    actual = system.compute_left_out_logits(groups)
    for group in set(groups):
        is_held_out = torch.tensor(groups == group, device=device)
        torch.testing.assert_close(
            actual[is_held_out], system.build_svms(is_held_out).compute_logits(gram[is_held_out])
        )


def test_least_squares_with_large_c_tolerates_gram_rounding_error():
    x = torch.randn(600, 5, generator=torch.Generator().manual_seed(0))
    gram = (x @ x.T / 5).double()
    system = LeastSquares(gram, torch.eye(5)[x.argmax(1)], 1e12, None)
    # As C grows, the scores converge to those of ordinary least squares with an intercept.
    design = torch.cat([x, torch.ones(600, 1)], 1).double()
    expected = design @ torch.linalg.lstsq(design, system.targets).solution
    assert (system.build_svms()(gram) - expected).abs().mean() < 0.02


def test_least_squares_balancing_has_no_effect_on_equal_classes():
    x, y, queries, _ = generate_clustered_vectors([20] * 3)
    on, off = (
        predict_arrays(
            fit_classifier(x, y, build_classifier_settings(multiclass="least_squares", balanced=b)),
            queries,
        )
        for b in (True, False)
    )
    np.testing.assert_allclose(on.svm_scores, off.svm_scores, atol=1e-9)
