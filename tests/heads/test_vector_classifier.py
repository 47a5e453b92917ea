"""VectorClassifier as an nn.Module: state, casts, autocast, gradients, compilation and export."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from head_helpers import build_kernel, generate_clustered_vectors
from torch import nn

from subcat_torch import InputError
from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import WeightedKernelSum
from subcat_torch.heads.prediction import Prediction

FUSED = {"classifier.term": 0.5, "classifier.subcategory_size": 4}
VARIANTS = {
    "default": {},
    "fused_landmarks": FUSED | {"classifier.landmarks": 24, "classifier.feature": "lbp"},
    "pairs_faiss": FUSED | {"fusion.multiclass": "one_vs_one", "neighbors": "faiss"},
    "latent_hellinger": {"classifier": "latent_svm", "kernel": "hellinger"},
    "one_vs_rest_chi2": {"classifier": "one_vs_rest", "kernel": "chi2"},
    "svm_exp_chi2": {"classifier": "svm", "kernel": "exp_chi2"},
    "svm_polynomial": {"classifier": "svm", "kernel": "polynomial"},
}
ALL_VARIANTS = pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)


def build_settings(overrides):
    features = {"features": ["ifv", "lbp"]} if overrides else {}
    return compose_settings(features | overrides)


def list_novelty_features(settings):
    return [name for name, f in settings.active_features.items() if not f.has_codebook]


def fit_example(settings, dimensions=72, sizes=(14, 12, 8), device="cpu"):
    """Return a classifier of upright images and 6 rotated copies, and query vectors."""
    sources = np.r_[np.arange(sum(sizes)), np.arange(6)]
    train_vectors, queries = {}, {}
    for seed, name in enumerate(settings.active_features):
        x, labels, test_x, _ = generate_clustered_vectors(
            sizes, seed, dimensions=dimensions, noise=1.5, test_count=3
        )
        train_vectors[name] = torch.tensor(np.r_[x, np.roll(x[:6], 1, 1)], device=device).half()
        queries[name] = torch.tensor(test_x, device=device).half()
    kernel = WeightedKernelSum.from_settings(
        settings, train_vectors, list_novelty_features(settings)
    )
    options = {"groups": sources, "sources": sources, "copy_ridge": 0.1}
    return VectorClassifier.fit(kernel, labels[sources], settings.classifier, **options)[0], queries


def select_rows(vectors, rows):
    return {name: values[rows] for name, values in vectors.items()}


def assert_same_prediction(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


@ALL_VARIANTS
def test_classifier_survives_state_dict_deepcopy_and_pickle(overrides):
    settings = build_settings(overrides)
    classifier, queries = fit_example(settings)
    expected = classifier(queries)
    rebuilt = VectorClassifier.from_state_dict(
        classifier.state_dict(), settings, 3, list_novelty_features(settings)
    )
    for other in rebuilt, copy.deepcopy(classifier), pickle.loads(pickle.dumps(classifier)):
        assert_same_prediction(other(queries), expected)
        assert other.state_dict().keys() == classifier.state_dict().keys()


def test_from_state_dict_derives_absent_values_from_settings():
    settings = build_settings({"classifier.term": 0.5, "classifier.C": 3, "orientations": 2})
    state = fit_example(settings)[0].state_dict()
    for key in "sources", "head.penalty", "head.fusion_weight":
        del state[key]
    rebuilt = VectorClassifier.from_state_dict(state, settings, 3, ["lbp"])
    assert (rebuilt.penalty, rebuilt.fusion_weight) == (3, 0.5)
    assert rebuilt.sources.tolist() == 2 * list(range(20))
    with pytest.raises(KeyError, match=r"head\.fusion_weight"):
        VectorClassifier.from_state_dict(state, build_settings({"orientations": 2}), 3, ["lbp"])


def test_outputs_and_selected_values_follow_load_state_dict():
    classifier, queries = fit_example(build_settings(FUSED | {"classifier.term": 0}))
    other, _ = fit_example(build_settings(FUSED | {"classifier.C": 2}))
    other.kernel.vectors["lbp"].mul_(0.9)
    classifier(queries)
    classifier.load_state_dict(other.state_dict())
    assert (classifier.penalty, classifier.fusion_weight) == (2, 0.5)
    assert_same_prediction(classifier(queries), other(queries))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_casting_a_parent_module_leaves_results_unchanged(dtype):
    classifier, queries = fit_example(build_settings(FUSED))
    expected, state = classifier(queries), copy.deepcopy(classifier.state_dict())
    parent = nn.ModuleList([classifier, nn.Linear(1, 1)]).to(dtype)
    assert parent[1].weight.dtype == dtype
    torch.testing.assert_close(classifier.state_dict(), state, rtol=0, atol=0)
    assert_same_prediction(classifier(queries), expected)


def test_to_moves_every_buffer_without_casting():
    classifier, _ = fit_example(build_settings(VARIANTS["fused_landmarks"]))
    dtypes = [buffer.dtype for buffer in classifier.buffers()]
    classifier.to("meta", torch.float16)
    assert [(b.dtype, b.is_meta) for b in classifier.buffers()] == [(d, True) for d in dtypes]


def test_moved_classifier_predicts_the_same(device):
    classifier, queries = fit_example(build_settings(FUSED))
    expected = classifier(queries)
    actual = classifier.to(device)({name: x.to(device) for name, x in queries.items()})
    assert_same_prediction(Prediction._make(field.cpu() for field in actual), expected, 1e-9)


@pytest.mark.parametrize("overrides", [FUSED, VARIANTS["fused_landmarks"]])
def test_autocast_changes_neither_fit_nor_forward(overrides, device):
    settings, dimensions = build_settings(overrides), 4608  # long vectors use float32 on a CPU
    classifier, queries = fit_example(settings, dimensions, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual = fit_example(settings, dimensions, device=device)[0](queries, exact=False)
    assert_same_prediction(actual, classifier(queries, exact=False))


def test_inference_mode_works_with_worker_threads():
    settings = build_settings(FUSED)
    classifier, queries = fit_example(settings)
    queries = select_rows(queries, torch.arange(600) % 9)
    with torch.inference_mode():
        predictions = classifier(queries), fit_example(settings)[0](queries)
    for actual in predictions:
        assert_same_prediction(actual, classifier(queries))


def test_probabilities_are_differentiable_in_the_queries():
    classifier, queries = fit_example(build_settings(FUSED))
    inputs = [x[1:3].double().requires_grad_() for x in queries.values()]

    def compute_probabilities(*vectors):
        return classifier(dict(zip(queries, vectors, strict=True))).probabilities

    assert torch.autograd.gradcheck(compute_probabilities, inputs, fast_mode=True)


@ALL_VARIANTS
def test_compiled_forward_matches_eager(overrides):
    classifier, queries = fit_example(build_settings(overrides))
    torch.compiler.reset()
    compiled = torch.compile(classifier, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_prediction(compiled(queries), classifier(queries), 1e-6)
        classifier.head.sharpness.mul_(2)
        classifier.kernel.vectors[next(iter(queries))].mul_(0.9)
        assert_same_prediction(compiled(queries), classifier(queries), 1e-6)


def export_classifier(classifier, queries):
    batch = torch.export.Dim("batch")
    shapes = {"vectors": {name: {0: batch} for name in queries}}
    return torch.export.export(classifier, (queries,), dynamic_shapes=shapes)


@ALL_VARIANTS
def test_exported_forward_matches_eager_at_any_batch_size(overrides):
    classifier, queries = fit_example(build_settings(overrides))
    exported = export_classifier(classifier, select_rows(queries, slice(4))).module()
    for batch in queries, select_rows(queries, slice(1)):
        assert_same_prediction(exported(batch), classifier(batch), 1e-6)


def test_exported_program_can_be_saved_and_loaded():
    classifier, queries = fit_example(build_settings({}))
    file = io.BytesIO()
    torch.export.save(export_classifier(classifier, queries), file)
    file.seek(0)
    assert_same_prediction(torch.export.load(file).module()(queries), classifier(queries), 1e-6)


def test_feature_names_do_not_collide_with_module_attributes():
    settings = build_settings(FUSED)
    names = ["training", "type", "keys", "vectors", "_modules", "0", "é"]
    features = dict.fromkeys(names, settings.features["lbp"])
    settings = settings.model_copy(update={"features": features})
    classifier, queries = fit_example(settings)
    rebuilt = VectorClassifier.from_state_dict(classifier.state_dict(), settings, 3, names)
    assert list(rebuilt.kernel.vectors) == names
    assert_same_prediction(rebuilt.eval()(queries), classifier(queries))
    exported = export_classifier(classifier, queries).module()
    assert_same_prediction(exported(queries), classifier(queries), 1e-6)


def test_forward_rejects_missing_features_and_wrong_shapes():
    classifier, queries = fit_example(build_settings(FUSED))
    with pytest.raises(InputError, match=r"features \['ifv', 'lbp'\], got \['ifv'\]"):
        classifier({"ifv": queries["ifv"]})
    with pytest.raises(InputError, match=r"shape \(T, 72\), got \(9, 5\)"):
        classifier(queries | {"lbp": queries["lbp"][:, :5]})


@pytest.mark.parametrize(
    "overrides", [FUSED, VARIANTS["pairs_faiss"], VARIANTS["latent_hellinger"]]
)
def test_forward_accepts_an_empty_batch(overrides):
    classifier, queries = fit_example(build_settings(overrides))
    assert classifier(select_rows(queries, slice(0))).probabilities.shape == (0, 3)


def test_neighbors_count_a_rotated_copy_as_its_original():
    x, sources = np.eye(4)[[0, 1, 2]], np.array([0, 1, 0])
    classifier, _ = VectorClassifier.fit(
        build_kernel(x), sources, build_settings({}).classifier, groups=sources, sources=sources
    )
    queries = torch.tensor([[0, 0.6, 0.8, 0], [0, 0.8, 0.6, 0]])
    assert classifier({"x": queries}).neighbor_indices.tolist() == [[0, 1, -1], [1, 0, -1]]


def test_held_out_predictions_cover_upright_images_and_exclude_their_groups():
    x, labels, *_ = generate_clustered_vectors([12, 12], mode_count=1, noise=0.3)
    sources = np.r_[np.arange(24), np.arange(5)]
    _, (indices, held_out) = VectorClassifier.fit(
        build_kernel(x[sources]),
        labels[sources],
        build_settings({}).classifier,
        groups=sources // 2,
        sources=sources,
    )
    assert indices.tolist() == list(range(24))
    assert held_out.labels.tolist() == labels.tolist()
    assert (held_out.neighbor_indices // 2 != indices[:, None] // 2).all()
    assert (held_out.neighbor_indices // 12 == indices[:, None] // 12).all()


def test_novelty_threshold_requires_enough_calibration_images():
    classifier, _ = fit_example(build_settings(FUSED))
    assert classifier.get_novelty_threshold(0.028572) == 1 - 0.028572
    with pytest.raises(InputError, match=r"at least 99 calibration images, got 34.*0\.028572"):
        classifier.get_novelty_threshold(0.01)
    classifier.novelty = None
    with pytest.raises(InputError, match="not calibrated"):
        classifier.get_novelty_threshold(0.1)
    classifier, queries = fit_example(compose_settings({"features": "ifv"}))
    assert classifier(queries).novelty.isnan().all()
    with pytest.raises(InputError, match="without a codebook"):
        classifier.get_novelty_threshold(0.1)


def test_prediction_selects_and_concatenates_tensors_and_arrays():
    classifier, queries = fit_example(build_settings(FUSED))
    tensors = classifier(queries)
    for prediction in tensors, tensors.numpy():
        parts = [prediction.select(slice(4)), prediction.select(slice(4, None))]
        assert_same_prediction(Prediction.concatenate(parts), prediction)
        assert prediction.select(5).labels == prediction.probabilities[5].argmax()
