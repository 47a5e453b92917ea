import sys

import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from subcat_torch.evaluation import retrieval


@pytest.mark.parametrize("with_faiss", [True, False])
def test_nearest_neighbors_rank_by_cosine(with_faiss, monkeypatch):
    if with_faiss:
        pytest.importorskip("faiss")
    else:
        monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr(retrieval, "MAX_BLOCK_ELEMENTS", 7 * 8)
    vectors = np.random.default_rng(0).normal(size=(30, 8))
    cosines = vectors @ vectors[3] / np.linalg.norm(vectors, axis=1) / np.linalg.norm(vectors[3])
    for count in (5, 100):
        order, scores = retrieval.find_nearest_neighbors(vectors[3], list(vectors), count)
        assert order.tolist() == np.argsort(-cosines)[:count].tolist()
        assert scores == pytest.approx(cosines[order], abs=1e-6)


def test_retrieval_precisions_match_scikit_learn_across_blocks(monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_BLOCK_ELEMENTS", 100)
    labels = np.array([*"abc" * 10, "singleton"])
    vectors = np.random.default_rng(0).normal(size=(31, 8)) + (labels == "a")[:, None]
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = [
        average_precision_score(np.delete(labels == label, i), np.delete(units @ units[i], i))
        for i, label in enumerate(labels[:-1])
    ]
    assert retrieval.compute_retrieval_precisions(list(vectors), labels) == pytest.approx(expected)
