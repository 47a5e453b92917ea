"""FisherEncoder against VLFeat and float64, its occupancy entries, and its training."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import FIXTURE_DIRECTORY, compute_cosine, generate_grain, write_grains
from mixture_helpers import convert_tensors, generate_mixture
from torch import nn

import subcat_torch
from subcat_torch import DenseSIFT, FisherEncoder, InputError
from subcat_torch.features import fisher
from subcat_torch.features.pooling import as_local_features, pool_features
from subcat_torch.ops.gmm import Mixture, Projection

VLFEAT = {
    name: torch.from_numpy(value)
    for name, value in np.load(FIXTURE_DIRECTORY / "vlfeat.npz").items()
}
OCCUPANCY = 0.15
CENTERS = torch.tensor([-20.0, 20.0])[:, None, None]


def build_vlfeat_encoder(device="cpu", fused=True, **options):
    mixture = Mixture._make(VLFEAT[name] for name in Mixture._fields)
    return FisherEncoder(mixture, fused=fused, **options).to(device)


def generate_disjoint_sets(seed):
    """Return the descriptors (2, 100, 16) of two images that share no mixture component."""
    return CENTERS + torch.randn(2, 100, 16, generator=torch.Generator().manual_seed(seed))


def build_exact_encoder(sets, occupancy, **options):
    """Return an encoder with one maximum-likelihood component for each of `sets`."""
    mixture = Mixture(torch.full((2,), 0.5), sets.mean(1), sets.var(1, correction=0))
    return FisherEncoder(mixture, occupancy=occupancy, **options)


def generate_half_flat_images():
    """Return 12 images in 3 classes, whose right halves are constant, and their labels."""
    labels = torch.arange(12) % 3
    pixels = np.stack([generate_grain(int(label), seed) for seed, label in enumerate(labels)])
    pixels[..., 20:] = 128
    return torch.from_numpy(pixels)[:, None], labels


def test_fisher_vector_matches_vlfeat(backend):
    actual = build_vlfeat_encoder(*backend)(VLFEAT["points"].to(backend.device))
    assert compute_cosine(actual, VLFEAT["fisher"]) >= 0.9999
    assert float(actual.norm()) == pytest.approx(1)


def test_fisher_vector_is_invariant_to_order_blocks_and_repetition(quick_backend):
    encoder = build_vlfeat_encoder(*quick_backend)
    points = VLFEAT["points"].to(quick_backend.device)
    blocks = map(as_local_features, points.flip(0).repeat(3, 1)[None].split(77, 1))
    assert compute_cosine(pool_features([encoder], blocks)[0], encoder(points)) > 1 - 1e-7


def test_fisher_vector_of_half_flat_image_matches_float64(backend):
    """The flat descriptors get a component at the variance floor, the worst case for float32."""
    images, _ = generate_half_flat_images()
    exact = DenseSIFT(bin_size=4)(images.double() / 255)
    encoder = FisherEncoder.fit(exact.flatten(0, 1), 8, 24, fused=backend.fused)
    expected = encoder(exact[:1])
    descriptors = DenseSIFT(bin_size=4, fused=backend.fused)(images[:1].to(backend.device))
    assert compute_cosine(encoder.to(backend.device, torch.float32)(descriptors), expected) > 0.9999


@pytest.mark.parametrize("root", [False, True])
@pytest.mark.parametrize("flat", [False, True])
def test_approximate_fisher_vectors_match_float64(flat, root):
    images = torch.from_numpy(np.stack([generate_grain(seed % 3, seed) for seed in range(12)]))
    images = generate_half_flat_images()[0] if flat else images[:, None]
    descriptors = DenseSIFT(bin_size=4, step=1, root=root)(images)
    encoder = FisherEncoder.fit(descriptors.flatten(0, 1), 32, 64, 5, approximate=True)
    actual = encoder(descriptors)
    expected = encoder.double()(descriptors.double())
    assert 1e-9 < 1 - (actual * expected).sum(1).min() < 1e-3


def test_encoder_reuses_prepared_terms_until_state_changes(backend, monkeypatch):
    calls, statistics_class = [], fisher.MixtureStatistics
    monkeypatch.setattr(
        fisher, "MixtureStatistics", lambda *args: calls.append(args) or statistics_class(*args)
    )
    with torch.inference_mode():
        encoder, points = build_vlfeat_encoder(*backend), VLFEAT["points"][:20].to(backend.device)
        expected = encoder(points)
        pool_features([encoder], [as_local_features([points])] * 2)
        assert len(calls) == 1
        encoder.mixture.means.add_(1)
        assert compute_cosine(encoder(points + 1), expected) > 0.9999
        assert len(calls) == 2


def test_encoder_copies_its_mixture():
    mixture = generate_mixture(3, 4)
    FisherEncoder(mixture).means.zero_()
    assert mixture.means.all()


def test_encoder_converts_float16_of_unsupported_size(triton_device):
    torch.manual_seed(0)
    projection = Projection(torch.zeros(384), torch.randn(384, 8) / 20)
    encoder = FisherEncoder(generate_mixture(3, 8), projection).to(triton_device)
    tokens = torch.randn(1, 30, 384, device=triton_device).half()
    assert encoder.chunk_bytes is None
    (actual,) = pool_features([encoder], [as_local_features(tokens)])
    torch.testing.assert_close(actual, encoder(tokens.float()))


def test_encoder_rejects_inconsistent_arguments():
    mixture = generate_mixture(3, 4)
    with pytest.raises(InputError, match=r"got \(2,\), \(3, 4\) and \(3, 4\)"):
        FisherEncoder(mixture._replace(weights=torch.ones(2)))
    with pytest.raises(InputError, match=r"basis \(F, 4\)"):
        FisherEncoder(mixture, Projection(torch.zeros(6), torch.ones(6, 5)))
    with pytest.raises(InputError, match="occupancy"):
        FisherEncoder(mixture, occupancy=2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("perturbation", [0, 1e-4])
def test_occupancy_alone_encodes_exactly_fitted_image(seed, perturbation, device):
    sets = generate_disjoint_sets(seed)
    vectors = build_exact_encoder(sets, OCCUPANCY).to(device)((sets + perturbation).to(device))
    expected = torch.cat([torch.zeros(2, 64), torch.eye(2)], 1)
    torch.testing.assert_close(vectors.cpu(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_occupancy_preserves_gradients_of_unseen_image(seed):
    sets, unseen = generate_disjoint_sets(seed), generate_disjoint_sets(seed + 100)
    gradients = (1 - OCCUPANCY) ** 0.5 * build_exact_encoder(sets, 0)(unseen)
    expected = torch.cat([gradients, OCCUPANCY**0.5 * torch.eye(2)], 1)
    torch.testing.assert_close(build_exact_encoder(sets, OCCUPANCY)(unseen), expected)


def test_vector_is_continuous_with_unit_norm_around_noise_threshold():
    sets = generate_disjoint_sets(0)
    shifted = sets[0] + torch.linspace(0, 0.2, 41)[:, None, None]
    vectors = build_exact_encoder(sets, OCCUPANCY)(shifted)
    torch.testing.assert_close(vectors.norm(dim=1), torch.ones(41))
    assert min(map(compute_cosine, vectors[:-1], vectors[1:])) > 0.99
    assert float(vectors[-1, -2:].square().sum()) == pytest.approx(OCCUPANCY)


@pytest.mark.parametrize("seed", range(3))
def test_classifier_recognizes_single_image_classes(tmp_path, seed):
    training_paths = write_grains(tmp_path / "training", {"a": 20, "b": 1, "c": 1}, seed)
    test_paths = write_grains(tmp_path / "test", dict.fromkeys("abc", 8), first_seed=100)
    model = subcat_torch.TextureClassifier(features="ifv", seed=seed)
    model.fit(training_paths, [path.parent.name for path in training_paths])
    assert model.predict(test_paths).tolist() == [path.parent.name for path in test_paths]


def test_trainable_encoder_starts_at_its_mixture():
    encoder, points = build_vlfeat_encoder(fused=False), VLFEAT["points"]
    expected = encoder(points)
    assert not list(encoder.parameters())
    assert len(list(encoder.requires_grad_().parameters())) == 3
    assert torch.equal(encoder(points), expected)
    assert not encoder.requires_grad_(False)(points).requires_grad


@pytest.mark.parametrize("occupancy", [0, OCCUPANCY])
def test_trainable_encoder_passes_gradcheck(occupancy):
    torch.manual_seed(0)
    mixture = convert_tensors(generate_mixture(3, 2), torch.float64)
    projection = convert_tensors(Projection(torch.randn(4), torch.randn(4, 2) / 2), torch.float64)
    encoder = FisherEncoder(mixture, projection, occupancy=occupancy, trainable=True)
    names, parameters = zip(*encoder.named_parameters(), strict=True)

    def encode_points(points, *offsets):
        return torch.func.functional_call(encoder, dict(zip(names, offsets, strict=True)), points)

    inputs = torch.randn(2, 6, 4).double(), *(0.3 * torch.randn_like(p) for p in parameters)
    assert torch.autograd.gradcheck(encode_points, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize(
    "build_optimizer",
    [lambda p: torch.optim.SGD(p, 2.0), lambda p: torch.optim.Adam(p, 0.03, fused=True)],
    ids=["sgd", "adam"],
)
def test_training_lowers_loss_and_keeps_mixture_valid(build_optimizer, device):
    """Only the mixture is trained, on descriptors with flat regions."""
    torch.manual_seed(0)
    images, labels = (part.to(device) for part in generate_half_flat_images())
    descriptors = DenseSIFT(bin_size=4, step=6)(images)
    encoder = FisherEncoder.fit(list(descriptors), 6, 8, occupancy=OCCUPANCY, trainable=True)
    model = nn.Sequential(encoder, nn.Linear(102, 3).requires_grad_(False).to(device))
    model[1].weight.mul_(20)
    optimizer, losses = build_optimizer(encoder.parameters()), []
    with torch.no_grad():
        model(descriptors)  # fills the cache, which the steps must invalidate
    for _ in range(300):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(descriptors), labels)
        loss.backward()
        assert all(parameter.grad.abs().max() < 20 for parameter in encoder.parameters())
        optimizer.step()
        losses.append(loss.item())
    assert np.mean(losses[-20:]) < 0.6 * losses[0]
    weights, _, variances = encoder.mixture
    assert weights.sum().item() == pytest.approx(1, abs=1e-5)
    assert weights.min() > 0 and variances.min() > 0
    expected = encoder(descriptors)
    with torch.no_grad():
        assert compute_cosine(encoder(descriptors), expected) > 0.999


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_extreme_offsets_give_valid_mixture(offset):
    encoder = build_vlfeat_encoder(trainable=True)
    with torch.no_grad():
        encoder.weight_offsets[0] = encoder.variance_offsets[0] = offset
        assert float(encoder(VLFEAT["points"]).norm()) == pytest.approx(1, abs=1e-5)
        assert float(encoder.mixture.weights.sum()) == pytest.approx(1)


@pytest.mark.parametrize("occupancy", [0, OCCUPANCY])
@pytest.mark.parametrize("case", ["flat", "one point at a mean", "exact fit"])
def test_gradients_are_bounded_with_unused_components(case, occupancy):
    sets = generate_disjoint_sets(0)
    encoder = build_exact_encoder(sets, occupancy, trainable=True)
    points = {
        "flat": encoder.means[0].expand(100, -1) + 1,
        "one point at a mean": encoder.means[:1],
        "exact fit": sets[0],
    }[case]
    points = points.clone().requires_grad_()
    vector = encoder(points)
    (vector @ torch.randn(len(vector), generator=torch.Generator().manual_seed(0))).backward()
    for tensor in (points, *encoder.parameters()):
        assert tensor.grad.abs().max() < 200


def test_gradients_reach_descriptors_and_external_mixture():
    points = VLFEAT["points"].clone().requires_grad_()
    means = VLFEAT["means"].clone().requires_grad_()
    FisherEncoder(Mixture(VLFEAT["weights"], means, VLFEAT["variances"]))(points).sum().backward()
    assert points.grad.any()
    # Translating the points and the means together leaves the vector unchanged.
    torch.testing.assert_close(points.grad.sum(0), -means.grad.sum(0), atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_trained_state_converts_between_fixed_and_trainable_encoders():
    torch.manual_seed(0)
    trained, points = build_vlfeat_encoder(trainable=True), VLFEAT["points"]
    for parameter in trained.parameters():
        parameter.normal_(std=0.1)
    expected, state = trained(points), trained.state_dict()
    fixed, trainable = build_vlfeat_encoder(), build_vlfeat_encoder(trainable=True)
    for encoder in (fixed, trainable):
        encoder.load_state_dict(state)
        assert torch.equal(encoder(points), expected)
    trainable.load_state_dict(fixed.state_dict())
    for encoder in (trainable, FisherEncoder.from_state_dict(state), trained.merge_offsets()):
        assert torch.equal(encoder(points), expected)
    assert list(trained.state_dict()) == ["weights", "means", "variances"]


def test_assigning_mixture_resets_offsets():
    encoder, fixed = build_vlfeat_encoder(trainable=True), build_vlfeat_encoder()
    offsets = encoder.mean_offsets
    offsets.data.fill_(1)
    encoder.mixture = fixed.mixture
    assert encoder.mean_offsets is offsets
    torch.testing.assert_close(encoder.mixture, fixed.mixture)


def test_compiled_training_step_matches_eager():
    encoder = build_vlfeat_encoder(occupancy=OCCUPANCY, trainable=True)
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    gradients = (
        torch.autograd.grad(function(VLFEAT["points"]).sum(), list(encoder.parameters()))
        for function in (compiled, encoder)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
