"""The contract that all poolings share: blocks, segments, module state, compilation."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from fake_cuda import GPU, FakeCudaMode
from mixture_helpers import generate_blobs

from subcat_torch import FisherEncoder, InputError
from subcat_torch.features.codebook_encoders import (
    BagOfWords,
    KernelCodebook,
    LocalityCoding,
    Vlad,
    Vocabulary,
)
from subcat_torch.features.local import LocalFeatures
from subcat_torch.features.pooling import MeanPooling, as_local_features, pool_features, signed_sqrt

POINTS = generate_blobs(300, dimension_count=12, separation=1)
OPTIONS = {
    FisherEncoder: {"occupancy": 0.15},
    BagOfWords: {"root": True},
    Vlad: {"root": True},
    LocalityCoding: {"root": False, "nearest": 3},
    KernelCodebook: {"root": False, "nearest": 3},
}
all_poolings = pytest.mark.parametrize("pooling_class", [*OPTIONS, MeanPooling])
fitted_poolings = pytest.mark.parametrize("pooling_class", OPTIONS)


def build_pooling(pooling_class, points=POINTS + 0.3, seed=0):
    if pooling_class is MeanPooling:
        return MeanPooling()
    if pooling_class is FisherEncoder:
        return FisherEncoder.fit(points, 4, 6, 3, seed, fused=False, **OPTIONS[FisherEncoder])
    whitened = 6 if pooling_class is Vlad else None
    return pooling_class(Vocabulary.fit(points, 7, whitened, 2, seed), **OPTIONS[pooling_class])


def build_fused_pooling(pooling_class, device="cpu", seed=0):
    pooling = build_pooling(pooling_class, seed=seed).to(device)
    pooling.fused = True
    return pooling


def assert_vectors_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def check_runs_and_segments(pooling, device):
    points = POINTS.to(device)
    sets = points.split([1, 100, 100, 99])
    expected = torch.stack([pooling(points) for points in sets])
    assert_vectors_close(pooling(list(sets)), expected)
    expected = torch.cat([expected[:2], torch.zeros_like(expected[:1]), expected[2:]])

    blocks = [
        LocalFeatures(points[101:151], [50], [3], 5),
        LocalFeatures(points[:101], np.array([1, 30, 70]), np.array([0, 1, 1]), 5),
        LocalFeatures(points[:0], [], [], 5),
        LocalFeatures(points[151:], [50, 99], [3, 4], 5),
    ]
    assert_vectors_close(pool_features([pooling], blocks)[0], expected)

    order = torch.randperm(300, generator=torch.Generator().manual_seed(0)).to(device)
    segment_ids = torch.repeat_interleave(torch.tensor([1, 100, 0, 100, 99])).to(device)
    first, second = (
        pooling.accumulate(as_local_features([points[rows]]), segment_ids[rows], 5)
        for rows in order.split(200)
    )
    assert_vectors_close(pooling.finalize(pooling.merge(first, second)), expected)


@all_poolings
def test_pooling_of_lists_runs_and_segments_matches_separate_sets(pooling_class, device):
    check_runs_and_segments(build_pooling(pooling_class).to(device), device)


def test_fisher_kernels_pool_lists_runs_and_segments(backend):
    pooling = build_pooling(FisherEncoder).to(backend.device)
    pooling.fused = backend.fused
    check_runs_and_segments(pooling, backend.device)


@all_poolings
def test_pooling_is_invariant_to_order_blocks_and_repetition(pooling_class, device):
    sets, pooling = POINTS.to(device).view(3, 100, -1), build_fused_pooling(pooling_class, device)
    blocks = sets.flip(1).repeat(1, 2, 1).split(33, 1)
    (vectors,) = pool_features([pooling], map(as_local_features, blocks))
    assert_vectors_close(vectors, torch.stack([pooling(points) for points in sets]))
    assert vectors.norm(dim=1).tolist() == pytest.approx([1] * 3, abs=1e-5)


def test_pool_features_serves_several_poolings_in_one_pass():
    poolings = list(map(build_pooling, OPTIONS))
    results = pool_features(poolings, map(as_local_features, POINTS[None].split(100, 1)))
    assert_vectors_close(results, [pooling(POINTS[None]) for pooling in poolings])


@all_poolings
def test_pooling_accepts_wide_descriptors(pooling_class):
    tokens = generate_blobs(200, dimension_count=384)
    pooling = build_pooling(pooling_class, tokens[:100])
    pooling.fused = True
    assert_vectors_close(pooling(tokens[100:]), pooling.double()(tokens[100:]).float())


@all_poolings
def test_pooling_ignores_autocast(pooling_class, device):
    points = POINTS.to(device)
    expected = build_pooling(pooling_class, points + 1)
    with torch.autocast(device):
        pooling = build_pooling(pooling_class, points + 1)
        vector, (streamed,) = (
            pooling(points),
            pool_features([pooling], [as_local_features([points])]),
        )
        from_bfloat16 = pooling(points.bfloat16())
    assert torch.equal(vector, expected(points))
    assert torch.equal(streamed[0], vector)
    torch.testing.assert_close(from_bfloat16, expected(points.bfloat16().float()))


class SegmentPooling(torch.nn.Module):
    def __init__(self, pooling):
        super().__init__()
        self.pooling = pooling

    def forward(self, sets, segment_ids):
        statistics = self.pooling.accumulate(as_local_features(sets), segment_ids, 4)
        return self.pooling(sets), self.pooling.finalize(statistics)


@all_poolings
def test_pooling_compiles_without_graph_breaks(pooling_class):
    torch.compiler.reset()
    module = SegmentPooling(build_fused_pooling(pooling_class))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    inputs = list(POINTS.split([100, 200])), torch.arange(300) % 3
    assert_vectors_close(compiled(*inputs), module(*inputs))
    module.load_state_dict(SegmentPooling(build_pooling(pooling_class, seed=1)).state_dict())
    assert_vectors_close(compiled(*inputs), module(*inputs))


@all_poolings
def test_pooling_exports_with_dynamic_shapes(pooling_class):
    pooling, dynamic = build_fused_pooling(pooling_class), torch.export.Dim.DYNAMIC
    program = torch.export.export(
        pooling, (POINTS.view(3, 100, -1),), dynamic_shapes=[{0: dynamic, 1: dynamic}]
    )
    sets = POINTS.view(2, 150, -1)
    with torch.autocast("cpu"):
        assert_vectors_close(program.module()(sets), pooling(sets))


@fitted_poolings
def test_pooling_survives_copy_pickle_and_state_dict(pooling_class):
    pooling = build_fused_pooling(pooling_class)
    expected = pooling(POINTS)
    restored = pooling_class.from_state_dict(pooling.state_dict(), **OPTIONS[pooling_class])
    for other in (restored, copy.deepcopy(pooling), pickle.loads(pickle.dumps(pooling))):
        assert torch.equal(other(POINTS), expected)


def copy_into_buffers(pooling, state):
    for name, tensor in state.items():
        getattr(pooling, name).copy_(tensor)


def copy_through_data(pooling, state):
    for name, tensor in state.items():
        getattr(pooling, name).data.copy_(tensor)


def assign_buffers(pooling, state):
    for name, tensor in state.items():
        setattr(pooling, name, tensor)


def assign_tuples(pooling, state):
    source = type(pooling).from_state_dict(state, **OPTIONS[type(pooling)])
    for name in ("mixture", "projection", "vocabulary"):
        if hasattr(source, name):
            setattr(pooling, name, getattr(source, name))


@fitted_poolings
@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "update",
    [
        copy_into_buffers,
        copy_through_data,
        assign_buffers,
        assign_tuples,
        torch.nn.Module.load_state_dict,
    ],
)
def test_pooling_follows_changed_state(pooling_class, update, is_inference, device):
    points = POINTS.to(device)
    with torch.inference_mode(is_inference):
        pooling, other = (build_fused_pooling(pooling_class, device, seed) for seed in (0, 1))
        assert not torch.allclose(pooling(points), other(points), atol=1e-3)
        update(pooling, other.state_dict())
        assert torch.equal(pooling(points), other(points))


@fitted_poolings
def test_pooling_follows_dtype_conversion(pooling_class):
    pooling = build_fused_pooling(pooling_class)
    expected = pooling(POINTS)
    assert_vectors_close(pooling.double()(POINTS), expected.double())
    assert torch.equal(pooling.float()(POINTS), expected)
    assert torch.equal(pooling.half()(POINTS), expected)


@all_poolings
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulator needs Triton's interpreter")
def test_accumulate_and_finalize_do_not_synchronize_gpu(pooling_class, fused):
    pooling, segment_ids = build_pooling(pooling_class), torch.arange(300) % 3
    pooling.fused = fused

    def pool_runs_and_segments(points, segment_ids):
        features = as_local_features(points.split([100, 200]))
        statistics = pooling.accumulate(features, segment_ids, 3)
        return torch.cat([*pool_features([pooling], [features]), pooling.finalize(statistics)])

    expected = pool_runs_and_segments(POINTS, segment_ids)
    with FakeCudaMode(metered=True) as gpu:
        pooling.to(GPU)
        inputs = POINTS.to(GPU), segment_ids.to(GPU)
        assert gpu.meter.measure_counts(pool_runs_and_segments, *inputs)["syncs"] == 0
        assert gpu.meter.measure_counts(pooling, inputs[0])["syncs"] > 0
        actual = pool_runs_and_segments(*inputs).cpu()
    assert_vectors_close(actual, expected)


def test_pooling_is_thread_safe():
    pooling = build_fused_pooling(FisherEncoder)
    with ThreadPoolExecutor(4) as executor:
        vectors = list(executor.map(pooling, POINTS.split(10)))
    assert torch.equal(torch.stack(vectors), torch.stack([*map(pooling, POINTS.split(10))]))


@pytest.mark.parametrize("pooling_class", [FisherEncoder, Vlad, LocalityCoding, MeanPooling])
def test_pool_features_is_differentiable_after_inference(pooling_class):
    with torch.inference_mode():
        pooling = build_pooling(pooling_class)
        pooling(POINTS)
    points = POINTS.clone().requires_grad_()
    blocks = (LocalFeatures(block, [100], [i % 2], 2) for i, block in enumerate(points.split(100)))
    results = (
        pool_features([pooling], blocks)[0],
        pooling([torch.cat(points.split(100)[::2]), points[100:200]]),
    )
    gradients = (torch.autograd.grad(result[:, ::2].sum(), points) for result in results)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    "descriptors",
    [
        torch.ones(0, 12),
        torch.ones(5, 11),
        torch.ones(5, 12, dtype=torch.int64),
        torch.full((5, 12), torch.nan),
        [],
        [torch.ones(5, 12), torch.ones(0, 12)],
        [torch.ones(5, 12), torch.ones(5, 11)],
        [torch.full((5, 12), torch.inf)],
    ],
)
def test_pooling_rejects_invalid_descriptors(descriptors):
    with pytest.raises(InputError, match="Expected"):
        build_pooling(FisherEncoder)(descriptors)


@pytest.mark.parametrize(
    ("segment_ids", "segment_count"), [([0, 2], 2), ([-1, 0], 2), ([0], 2), ([0, 1], None)]
)
def test_accumulate_rejects_invalid_segments(segment_ids, segment_count):
    features = as_local_features([POINTS[:2]])
    with pytest.raises(InputError, match="segment_ids"):
        MeanPooling().accumulate(features, torch.tensor(segment_ids), segment_count)


def test_signed_sqrt_is_exact_with_bounded_derivative():
    values = torch.tensor([[-4.0, -1e-20, 0, 1e-12, 1]], requires_grad=True)
    roots = signed_sqrt(values)
    assert torch.equal(roots, values.sign() * values.abs().sqrt())
    roots.sum().backward()
    assert values.grad[0, [0, 4]].tolist() == [0.25, 0.5]
    assert 0 < values.grad.min() < values.grad.max() < 30
