"""Time the classifier on many generated vectors of 768 dimensions in 47 classes.

`default` is the presets' classifier: an RBF kernel, least squares and novelty. `paper` is
SubcategoryClassifier, with a linear kernel and one-vs-one SVMs.
"""

import argparse
import resource
import time

import numpy as np
from common import generate_vectors

from subcat_torch import SubcategoryClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum

TEST_COUNT = 10_000


def fit_default(x, y, landmark_count):
    settings = compose_settings({"classifier.landmarks": landmark_count}).classifier
    kernel = WeightedKernelSum({"x": Kernel("rbf", x)}, {"all": {"x": 1}, "novelty": {"x": 1}})
    classifier, _ = VectorClassifier.fit(kernel, y.numpy(), settings)
    return lambda queries: classifier({"x": queries}, exact=False).labels.numpy()


def fit_paper(x, y, landmark_count):
    return SubcategoryClassifier(landmarks=landmark_count).fit(x.float(), y).predict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifier", choices=["default", "paper"])
    parser.add_argument("--vectors", type=int, default=40_000)
    parser.add_argument("--landmarks", type=int, default=8000)
    arguments = parser.parse_args()
    x, y, queries, test_labels = generate_vectors(47, arguments.vectors, TEST_COUNT, 768)
    start = time.perf_counter()
    predict = {"default": fit_default, "paper": fit_paper}[arguments.classifier](
        x, y, arguments.landmarks
    )
    fit_end = time.perf_counter()
    predicted = np.concatenate([predict(block) for block in queries.split(1000)])
    print(
        f"{arguments.classifier}, {arguments.vectors} vectors, {arguments.landmarks} landmarks:"
        f" fit {fit_end - start:.0f} s,"
        f" predict {TEST_COUNT} in {time.perf_counter() - fit_end:.0f} s,"
        f" {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB,"
        f" accuracy {100 * np.mean(predicted == test_labels.numpy()):.2f}"
    )
