"""The moments of every backend against their definition."""

import os
import subprocess
import sys

import pytest
import torch
from mixture_helpers import convert_tensors, generate_mixture

from subcat_torch import FisherEncoder
from subcat_torch.ops.gmm import Mixture, MixtureStatistics, Projection


@pytest.mark.parametrize(
    ("count", "point_size", "dimension_count", "component_count"),
    [
        (1, 128, 64, 64),
        (101, 128, 80, 70),
        (1100, 7, 3, 1),
        (53, None, 65, 130),
        (40, 384, 32, 5),
        (40, None, 384, 3),
    ],
)
def test_statistics_match_definition_for_any_shape(
    backend, count, point_size, dimension_count, component_count
):
    torch.manual_seed(count)
    mixture = generate_mixture(component_count, dimension_count)
    points, projection = torch.randn(2, count, point_size or dimension_count) + 1, None
    y = points.double()
    if point_size:
        basis = torch.randn(point_size, dimension_count) / max(11, point_size**0.5)
        y = (y - 1) @ basis.double()
        projection = convert_tensors(Projection(torch.ones(point_size), basis), backend.device)
    normal = torch.distributions.Normal(mixture.means.double(), mixture.variances.double().sqrt())
    logits = normal.log_prob(y[:, :, None]).sum(3) + mixture.weights.log()
    residuals = y[:, :, None] - mixture.means
    powers = torch.cat([torch.ones_like(residuals[..., :1]), residuals, residuals**2], 3)
    expected = (logits.softmax(2)[..., None] * powers).sum(1)

    mixture = convert_tensors(mixture, backend.device)
    statistics = MixtureStatistics(mixture, projection, backend.fused)
    moments, log_likelihoods = statistics(points.to(backend.device))
    torch.testing.assert_close(moments.cpu(), expected, atol=2e-3, rtol=1e-4)
    torch.testing.assert_close(log_likelihoods.cpu(), logits.logsumexp(2).sum(1), atol=0, rtol=1e-5)


@pytest.mark.parametrize("lengths", [[0, 9000, 1, 0, 1030, 0], [1024, 0, 1024], [0, 0, 1, 0], [0]])
def test_segment_moments_match_separate_sets(backend, lengths):
    torch.manual_seed(0)
    mixture = convert_tensors(generate_mixture(3, 4), backend.device)
    segment_ids = torch.repeat_interleave(torch.tensor(lengths))[torch.randperm(sum(lengths))]
    points, segment_ids = (
        torch.randn(sum(lengths), 4).to(backend.device),
        segment_ids.to(backend.device),
    )
    statistics = MixtureStatistics(mixture, None, backend.fused)
    actual = statistics.compute_segment_moments(points, segment_ids, len(lengths))
    reference = MixtureStatistics(mixture, use_fused_kernels=False)
    expected = [reference(points[segment_ids == index][None])[0] for index in range(len(lengths))]
    torch.testing.assert_close(actual, torch.cat(expected), atol=5e-3, rtol=1e-4)


def test_statistics_accept_any_memory_layout(quick_backend):
    mixture = convert_tensors(generate_mixture(3, 64), quick_backend.device)
    column_major = mixture._replace(means=mixture.means.T.contiguous().T)
    points = torch.randn(1, 9, 64, device=quick_backend.device)
    results = (
        MixtureStatistics(m, None, quick_backend.fused)(points) for m in (mixture, column_major)
    )
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("component_count", "dimension_count", "separation"),
    [(256, 64, 0.3), (130, 80, 0.5), (128, 49, 0.02), (128, 8, 1.0), (70, 25, 0.02)],
)
@pytest.mark.parametrize(
    ("approximate", "tolerance", "count_tolerance"), [(False, 1e-6, 1e-3), (True, 1e-3, 0.1)]
)
def test_cpu_kernel_is_precise_with_narrow_and_overlapping_components(
    component_count, dimension_count, separation, approximate, tolerance, count_tolerance
):
    torch.manual_seed(component_count)
    deviations = 0.8 + 0.4 * torch.rand(component_count, dimension_count)
    deviations[:4] *= torch.tensor([0.02, 0.05, 0.1, 0.3])[:, None]
    means = separation * torch.randn(component_count, dimension_count)
    mixture = Mixture(torch.rand(component_count).softmax(0), means, deviations**2)
    labels = torch.randint(component_count, (1700,))
    points = means[labels] + deviations[labels] * torch.randn(1700, dimension_count)
    points[0], points[1] = mixture.weights @ means, 30 * points[1]
    moments, log_likelihood = MixtureStatistics(mixture, approximate=approximate)(points[None])
    reference = convert_tensors(mixture, torch.float64)
    expected, expected_log_likelihood = MixtureStatistics(reference)(points[None].double())
    counts, expected_counts = moments[..., 0], expected[..., 0]
    torch.testing.assert_close(counts, expected_counts, atol=count_tolerance, rtol=1e-4)
    rtol = max(1e-5, tolerance / 5)
    torch.testing.assert_close(log_likelihood, expected_log_likelihood, atol=0, rtol=rtol)
    vector = FisherEncoder(mixture, approximate=approximate)(points).double()
    cosine = vector @ FisherEncoder(reference)(points.double())
    assert float(cosine) == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("approximate", [False, True])
@pytest.mark.parametrize("scale", [1e12, 1e30])
def test_cpu_kernel_stays_in_bounds_when_points_overflow(scale, approximate):
    torch.manual_seed(0)
    mixture = Mixture(torch.ones(130) / 130, torch.randn(130, 64), torch.ones(130, 64))
    points = torch.randn(2, 900, 64)
    points[0] *= scale
    moments, _ = MixtureStatistics(mixture, approximate=approximate)(points)
    assert float(moments[1, :, 0].sum()) == pytest.approx(900, rel=1e-3 if approximate else 1e-4)


def test_approximate_kernel_keeps_uniform_posteriors_of_many_components():
    mixture = Mixture(torch.ones(4096) / 4096, torch.zeros(4096, 8), torch.ones(4096, 8))
    moments, _ = MixtureStatistics(mixture, approximate=True)(torch.randn(1, 60, 8))
    assert float(moments[0, :, 0].sum()) == pytest.approx(60, rel=1e-3)


THRESHOLD_SCRIPT = """
import numpy as np
from numba import njit
from subcat_torch.ops.cpu.simd import VECTOR_WIDTH
from subcat_torch.ops.cpu.tiles import COMPRESS_WIDTH, append_above_threshold, get_column, get_row
@njit
def list_entries(values, threshold):
    entries, count = np.empty(values.size + COMPRESS_WIDTH, np.uint32), np.int64(0)
    for row in range(len(values)):
        count = append_above_threshold(values[row], threshold, row, entries, count)
    return [(get_row(entry), get_column(entry)) for entry in entries[:count]]
values = np.random.default_rng(0).random((1024, 3 * VECTOR_WIDTH + 64), np.float32)
values[3, 5] = np.nan
for threshold in map(np.float32, (0, 0.9, 2)):
    assert list_entries(values, threshold) == list(map(tuple, np.argwhere(values >= threshold)))
"""


@pytest.mark.parametrize("variables", [{}, {"NUMBA_CPU_NAME": "generic"}])
def test_append_above_threshold_matches_argwhere_on_any_processor(variables):
    subprocess.run([sys.executable, "-c", THRESHOLD_SCRIPT], env=os.environ | variables, check=True)
