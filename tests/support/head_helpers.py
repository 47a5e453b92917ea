"""Synthetic vectors, and classifiers with a linear kernel over them."""

import numpy as np
import torch

from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum


def build_classifier_settings(neighbors="gram", svdd="batched", **changes):
    """Return the paper's settings, but with balanced classes."""
    paper = {"multiclass": "one_vs_one", "C": 1.6, "term": 1}
    overrides = {"neighbors": neighbors, "svdd": svdd, "classifier": paper | changes}
    return compose_settings(overrides).classifier


def generate_clustered_vectors(
    sizes, seed=0, mode_count=3, dimensions=40, noise=0.8, test_count=20
):
    """Return unit vectors of multimodal classes: training x and y, then test x and y."""
    random = np.random.default_rng(seed)
    centers = random.normal(size=(len(sizes), mode_count, dimensions))
    centers += 0.5 * random.normal(size=(len(sizes), 1, dimensions)) + 1

    def draw_vectors(counts):
        labels = np.repeat(np.arange(len(sizes)), counts)
        x = centers[labels, np.arange(len(labels)) % mode_count]
        x = x + noise * random.normal(size=x.shape)
        return x / np.linalg.norm(x, axis=1, keepdims=True), labels

    return *draw_vectors(sizes), *draw_vectors(test_count)


def build_kernel(x, name="linear", device="cpu"):
    """Return an unfitted kernel with the single feature "x"."""
    kernel = Kernel(name, torch.as_tensor(x, device=device))
    return WeightedKernelSum({"x": kernel}, {"all": {"x": 1.0}})


def fit_classifier(x, y, settings=None, device="cpu", kernel="linear", **options):
    settings = settings or build_classifier_settings()
    return VectorClassifier.fit(build_kernel(x, kernel, device), y, settings, **options)[0]


def predict_arrays(classifier, queries):
    queries = torch.as_tensor(queries, device=classifier.kernel.device)
    return classifier({"x": queries}, exact=False).numpy()


def stack_scores(prediction):
    """Return the multiclass SVM's scores, the head's scores and the probabilities."""
    return np.stack([prediction.svm_scores, prediction.scores, prediction.probabilities])
