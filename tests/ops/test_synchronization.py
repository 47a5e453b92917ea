"""How often the routines block the host, on the simulated GPU."""

from collections import Counter

import numpy as np
import pytest
import torch
from fake_cuda import GIB, GPU, FakeCudaMode
from gpu_workloads import (
    DOWNSCALING_OVERRIDES,
    allocate_images,
    build_fisher_extractors,
    sample_dtd_sizes,
)
from head_helpers import build_classifier_settings, generate_clustered_vectors

from subcat_torch import DenseSIFT, GaussianMixture
from subcat_torch.features.extractor import extract_vectors
from subcat_torch.heads.clustering import find_subcategories
from subcat_torch.ops.device import AsyncHostCopy, upload
from subcat_torch.ops.kmeans import fit_kmeans
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.ops.qp import BoxQP, solve_qp
from subcat_torch.ops.svdd import centre_weights

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is checked instead")


@pytest.fixture
def meter():
    with FakeCudaMode(metered=True) as gpu:
        yield gpu.meter


def generate_points():
    return torch.from_numpy(generate_clustered_vectors([60, 60], dimensions=4)[0]).float()


@pytest.mark.parametrize(
    "synchronize",
    [
        lambda x: float(x[0]),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x.numpy(force=True),
        lambda x: x[x > 0],
        lambda x: x[torch.arange(2)],
        lambda x: x.unique(),
        lambda x: x.new_tensor([1.0]),
        lambda x: torch.ones(3).to(GPU, non_blocking=True),
        lambda x: torch.ones(3).to(x),
        lambda x: torch.linalg.cholesky(x.diag()),
    ],
)
def test_meter_detects_synchronization(meter, synchronize):
    x = upload(torch.ones(3), GPU)
    assert meter.measure_counts(lambda: (x * 2).view(3, 1).sum()) == {"launches": 2}
    assert meter.measure_counts(synchronize, x)["syncs"] == 1


def test_async_host_copy_is_invalid_until_awaited(meter):
    copy = AsyncHostCopy([torch.ones(3, device=GPU)], GPU)
    assert not copy.is_complete() and copy._tensors[0].isnan().all()
    assert copy.wait()[0].tolist() == [1, 1, 1]


def test_block_length_follows_the_free_memory_without_synchronizing():
    with FakeCudaMode(8 * GIB, metered=True, shapes_only=True) as gpu:
        assert compute_block_length(GPU, 2**20) == 2048
        assert compute_block_length(GPU, 2**20, max_length=5) == 5
        allocation = torch.empty(7 * GIB, dtype=torch.uint8, device=GPU)
        assert compute_block_length(GPU, 2**20) == 256
        assert compute_block_length(GPU, allocation.numel()) == 1
    assert not gpu.meter.counts


@pytest.mark.parametrize(
    "overrides", [{}, DOWNSCALING_OVERRIDES, {"descriptor": {"scaling": "bins"}}]
)
def test_fisher_extraction_is_batched_and_does_not_synchronize(overrides):
    batches = [(384, 512)], sample_dtd_sizes(12), [(400, 400), (5, 700), (72, 72), (1, 1)]
    with FakeCudaMode(metered=True, shapes_only=True) as gpu:
        extractors = build_fisher_extractors(overrides, GPU)

        def encode_batch(sizes):
            extract_vectors(extractors, allocate_images(sizes).to(GPU))

        encode_batch(batches[0])  # the first batch also prepares the codebook
        single, mixed, extreme = (gpu.meter.measure_counts(encode_batch, b) for b in batches)
    assert "syncs" not in single + mixed + extreme
    if "scaling" not in overrides.get("descriptor", ()):  # else they depend on the bins that fit
        assert single == mixed == extreme


def test_codebooks_share_one_descriptor_pass():
    with FakeCudaMode(metered=True, shapes_only=True) as gpu:
        images = allocate_images(sample_dtd_sizes(9)).to(GPU)
        extract_vectors(build_fisher_extractors({}, GPU, codebook_count=3), images)
    kernel_counts = gpu.meter.kernel_counts
    assert (kernel_counts["read_dense"], kernel_counts["accumulate_moments"]) == (1, 3)


def test_sift_sampling_is_batched_and_does_not_synchronize():
    with FakeCudaMode(metered=True, shapes_only=True) as gpu:
        sift, indices = DenseSIFT(scales=(1, 0.5)), np.array([7, 0, 20_000])

        def sample_batch(count):
            sift.sample(allocate_images(sample_dtd_sizes(count)).to(GPU), [indices] * count)

        single, batched = (gpu.meter.measure_counts(sample_batch, count) for count in (1, 9))
    assert single == batched and "syncs" not in batched


def test_em_and_kmeans_do_not_synchronize_per_step(meter):
    points, generator = upload(generate_points(), GPU), torch.Generator().manual_seed(0)
    for step_count in (2, 12):
        counts = meter.measure_counts(GaussianMixture(3, step_count, 0, fused=False).fit, points)
        assert (counts["syncs"], counts["event_waits"]) == (3, 1)
    assert "syncs" not in meter.measure_counts(fit_kmeans, points[None], 3, 4, generator)


def test_em_stops_at_the_same_step_despite_asynchronous_polling():
    points = generate_points()
    expected = GaussianMixture(3, 10_000, 0.01, fused=False).fit(points)
    with FakeCudaMode(metered=True) as gpu:
        actual = GaussianMixture(3, 10_000, 0.01, fused=False).fit(upload(points, GPU))
        assert len(actual.history) < gpu.meter.counts["downloads"] < len(actual.history) + 20
        # k-means sums in another order on a GPU, so only another GPU fit is bitwise equal.
        truncated = GaussianMixture(3, len(expected.history), 0, fused=False)
        assert torch.equal(actual.mixture.means, truncated.fit(upload(points, GPU)).mixture.means)
    assert actual.history == truncated.history == pytest.approx(expected.history, abs=1e-5)


def test_qp_solver_synchronizes_once_for_any_step_count(meter):
    x, labels, *_ = generate_clustered_vectors([20, 20])
    gram, signs = torch.from_numpy(x @ x.T)[None], torch.from_numpy(2.0 * labels - 1)[None]
    problem = BoxQP(gram, None, signs, (9 * signs).clamp(max=0), (9 * signs).clamp(min=0))
    gpu_problem = BoxQP._make(part if part is None else upload(part, GPU) for part in problem)
    launch_counts = []
    for tolerance in (0.5, 1e-3):
        before = meter.counts.copy()
        actual = solve_qp(gpu_problem, tolerance, use_fused_kernels=False)
        counts = meter.counts - before
        assert (counts["syncs"], counts["event_waits"]) == (1, 0)
        expected = solve_qp(problem, tolerance, use_fused_kernels=False)
        assert torch.equal(actual.values.cpu(), expected.values)
        launch_counts.append(counts["launches"])
    assert launch_counts[0] < launch_counts[1]


def test_clustering_and_svdd_counts_do_not_grow_with_the_dataset():
    counts, settings = [], build_classifier_settings(subcategory_size=4)
    for class_count, size in ((2, 8), (5, 9)):
        x, labels, *_ = generate_clustered_vectors([size] * class_count)
        with FakeCudaMode(metered=True) as gpu:
            gram, labels = upload(x @ x.T, GPU), upload(labels, GPU)
            find_subcategories(gram, labels, class_count, settings, 0)
            mask = torch.ones(1, size, dtype=torch.bool, device=GPU)
            centre_weights(gram[None, :size, :size], mask, 1.6, "batched")
        assert gpu.meter.kernel_counts == Counter(smo_kernel=1)
        counts.append(gpu.meter.counts)
    assert counts[0] == counts[1] and counts[0]["syncs"] <= 6
