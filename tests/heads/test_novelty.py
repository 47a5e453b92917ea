"""The novelty detector and its percentile scale."""

import numpy as np
import pytest
import torch
from head_helpers import generate_clustered_vectors
from sklearn.metrics import roc_auc_score

from subcat_torch.heads.novelty import NoveltyDetector, compute_novelty_percentile


@pytest.mark.parametrize("copy_count", [1, 3])
def test_novelty_flags_training_classes_at_the_requested_rate_and_new_classes_more(
    copy_count, device
):
    x, y, queries, test_labels = generate_clustered_vectors([100] * 5, noise=1.0, test_count=400)
    x, y, groups = (
        np.tile(x[:400], (copy_count, 1)),
        np.tile(y[:400], copy_count),
        np.arange(400 * copy_count),
    )
    gram, cross = (torch.tensor(v @ x.T, device=device) for v in (x, queries))
    novelty = NoveltyDetector.fit(gram, y, groups % 400, 400)(cross).cpu().numpy()
    for rate, tolerance in ((0.05, 0.02), (0.3, 0.05)):
        assert np.mean(novelty[test_labels < 4] > 1 - rate) == pytest.approx(rate, abs=tolerance)
    assert roc_auc_score(test_labels == 4, novelty) > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_percentile_decreases_strictly_with_similarity_within_the_unit_interval(seed):
    reference_scores = torch.randn(30, 2, generator=torch.Generator().manual_seed(seed)).double()
    actual = compute_novelty_percentile(
        torch.linspace(-30, 30, 999).double()[:, None].expand(-1, 2), reference_scores
    )
    assert (actual.diff() < 0).all()
    assert 0 < actual.min() < actual.max() < 1
    expected = torch.arange(1, 31).double() / 31
    torch.testing.assert_close(
        compute_novelty_percentile(reference_scores, reference_scores).sort().values, expected
    )


def test_percentile_handles_identical_reference_scores():
    actual = compute_novelty_percentile(
        torch.tensor([[1.0, 1], [0, 0], [-1, -1]]), torch.zeros(9, 2)
    )
    assert actual[0] < 0.1
    assert actual[2] > 0.9
