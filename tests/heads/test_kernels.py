"""The kernels, against scikit-learn's, and their cache of the training vectors."""

import copy
import pickle
from typing import get_args
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.metrics import pairwise

from subcat_torch.config.schema import KernelName
from subcat_torch.heads import kernels
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum

KERNEL_NAMES = get_args(KernelName)


def generate_unit_rows(signed, row_count=90, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(row_count, 50)) * (random.random((row_count, 50)) < 0.6)
    return (x if signed else abs(x)) / np.linalg.norm(x, axis=1, keepdims=True)


def normalize_l1(x):
    return x / abs(x).sum(1, keepdims=True)


def compute_off_diagonal_mean(distances):
    return distances.sum() / (len(distances) * (len(distances) - 1))


def compute_reference_kernel(name, x, y, gamma):
    chi2 = pairwise.additive_chi2_kernel
    if name == "linear":
        return pairwise.linear_kernel(x, y)
    if name == "hellinger":
        return pairwise.linear_kernel(np.sqrt(normalize_l1(x)), np.sqrt(normalize_l1(y)))
    if name == "chi2":
        return 1 + chi2(normalize_l1(x), normalize_l1(y)) / 2
    if name == "exp_chi2":
        return pairwise.chi2_kernel(
            normalize_l1(x),
            normalize_l1(y),
            gamma / compute_off_diagonal_mean(-chi2(normalize_l1(y))),
        )
    if name == "rbf":
        spread = compute_off_diagonal_mean(pairwise.euclidean_distances(y, squared=True))
        return pairwise.rbf_kernel(x, y, gamma / spread)
    return pairwise.polynomial_kernel(x, y, 2, gamma, 1) / (1 + gamma) ** 2


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_matches_scikit_learn(name, dtype, device):
    x, queries = generate_unit_rows(False), generate_unit_rows(False, 20, seed=1)
    kernel = Kernel(name, torch.tensor(x, dtype=dtype, device=device), 0.7, 2)
    gram = kernel.fit()
    np.testing.assert_allclose(gram.cpu(), compute_reference_kernel(name, x, x, 0.7), atol=1e-6)
    cross, norms = kernel(torch.tensor(queries, dtype=dtype, device=device))
    expected = compute_reference_kernel(name, queries, x, 0.7)
    np.testing.assert_allclose(cross.cpu(), expected, atol=1e-6)
    np.testing.assert_allclose(norms.cpu(), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("hellinger", lambda a, b: np.sqrt(a * b)),
        ("chi2", lambda a, b: 2 * a * b / (a + b + 1e-99)),
    ],
)
def test_kernel_extends_to_negative_entries_by_sign(name, term):
    x = generate_unit_rows(True)
    a, b = normalize_l1(x)[:, None], normalize_l1(x)[None]
    expected = (np.sign(a * b) * term(abs(a), abs(b))).sum(2)
    np.testing.assert_allclose(Kernel(name, torch.tensor(x)).fit(), expected, atol=1e-12)


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_gram_matrix_is_positive_semidefinite_with_duplicates_and_zeros(name, seed):
    x = torch.tensor(generate_unit_rows(True, seed=seed)).half()
    x[1], x[2] = x[0], 0
    kernel = Kernel(name, x)
    gram = kernel.fit()
    assert torch.equal(gram, gram.T)
    assert torch.linalg.eigvalsh(gram).min() > -1e-6
    assert abs(gram[0, 0] + gram[1, 1] - 2 * gram[0, 1]) < 1e-12
    torch.testing.assert_close(kernel(x)[1], gram.diagonal())


@pytest.mark.parametrize("name", KERNEL_NAMES)
def test_gram_matrix_of_identical_vectors_is_one(name):
    gram = Kernel(name, torch.tensor(generate_unit_rows(True, 1)).repeat(4, 1)).fit()
    np.testing.assert_allclose(gram, 1, atol=1e-6)


def test_rbf_weights_parts_independently_of_their_variances():
    first, second = (torch.tensor(generate_unit_rows(True, seed=seed)) for seed in (0, 1))
    gram = Kernel("rbf", torch.cat([first, 1 + second / 50], 1), part_weights=(0.75, 0.25)).fit()
    expected = Kernel("rbf", first, 0.75).fit() * Kernel("rbf", second, 0.25).fit()
    torch.testing.assert_close(gram, expected)


def test_kernel_sum_weights_each_feature(device):
    torch.manual_seed(0)
    a, b = ((torch.randn(700, n, device=device) / n**0.5).half() for n in (5000, 30))
    joined = torch.cat([a.double() * 0.3**0.5, b.double() * 0.7**0.5], 1)
    features = {"a": Kernel("linear", a), "b": Kernel("linear", b)}
    kernel = WeightedKernelSum(features, {"all": {"a": 0.3, "b": 0.7}})
    gram = kernel.fit()["all"]
    cross, norms = kernel({"a": a[:9], "b": b[:9]})["all"]
    torch.testing.assert_close(gram, joined @ joined.T, atol=1e-6, rtol=0)
    torch.testing.assert_close((cross, norms), (gram[:9], gram.diagonal()[:9]))
    assert torch.equal(gram, gram.T)


def fit_cached_kernel():
    """Return a kernel that transforms its vectors and needs their norms, and queries."""
    x, queries = (torch.tensor(generate_unit_rows(True, n, seed=n)).half() for n in (90, 5))
    kernel = Kernel("rbf", x, part_weights=(0.5, 0.5))
    kernel.fit()
    return kernel, queries


@pytest.mark.parametrize(("max_cached_bytes", "transform_count"), [(2**20, 1), (0, 3)])
def test_kernel_reuses_training_transform_within_the_memory_limit(
    monkeypatch, max_cached_bytes, transform_count
):
    kernel, queries = fit_cached_kernel()
    transform = Mock(wraps=kernel._transform_vectors)
    compute_norms = Mock(wraps=kernels.compute_squared_norms)
    monkeypatch.setattr(kernels, "MAX_CACHED_BYTES", max_cached_bytes)
    monkeypatch.setattr(kernels, "compute_squared_norms", compute_norms)
    monkeypatch.setattr(kernel, "_transform_vectors", transform)
    first, _, third = (kernel(queries) for _ in range(3))
    assert sum(len(call.args[0]) == 90 for call in transform.call_args_list) == transform_count
    assert compute_norms.call_count == 1
    torch.testing.assert_close(third, first, rtol=0, atol=0)


MUTATIONS = {
    "assignment": lambda kernel: setattr(kernel, "vectors", kernel.vectors.flip(0)),
    "in_place": lambda kernel: kernel.vectors[7].neg_(),
    "data": lambda kernel: kernel.vectors.data[7].neg_(),
    "scales": lambda kernel: kernel.scales.data.mul_(2),
    "load_state_dict": lambda kernel: kernel.load_state_dict(
        {key: 2 * value for key, value in kernel.state_dict().items()}
    ),
}


@pytest.mark.parametrize("is_inference_mode", [False, True])
@pytest.mark.parametrize("mutate", MUTATIONS.values(), ids=MUTATIONS)
def test_kernel_output_follows_its_buffers(mutate, is_inference_mode):
    with torch.inference_mode(is_inference_mode):
        kernel, queries = fit_cached_kernel()
        before = kernel(queries)[0]
        mutate(kernel)
        after = kernel(queries)[0]
        assert not torch.equal(after, before)
        assert torch.equal(after, copy.deepcopy(kernel)(queries)[0])


def test_kernel_output_follows_a_change_of_one_entry():
    kernel, queries = fit_cached_kernel()
    before = kernel(queries)[0]
    kernel.vectors[7, 1] = 1
    assert (kernel(queries)[0] != before).any(0).nonzero().tolist() == [[7]]


def test_pickled_kernel_excludes_the_cache():
    kernel, queries = fit_cached_kernel()
    size = len(pickle.dumps(kernel))
    kernel(queries)
    assert len(pickle.dumps(kernel)) < 1.1 * size
