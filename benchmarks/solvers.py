"""Time the classifier on generated vectors against plain_classifier.py, and its other solvers."""

import time
import warnings

import faiss
import plain_classifier
import torch
from common import classify_vectors, generate_vectors, measure_seconds
from threadpoolctl import threadpool_limits

from subcat_torch.ops.gram import compute_cross_gram, compute_training_gram
from subcat_torch.ops.knn import find_nearest_members


def print_times(title, **times):
    print(
        f"{title}: "
        + ", ".join(f"{name} {1000 * seconds:.0f} ms" for name, seconds in times.items())
    )


def compare_with_baseline(thread_count):
    x, y, queries, _ = generate_vectors(11, 3564, 1188, 8192)
    arrays = x.float().numpy(), y.numpy(), queries.float().numpy()
    with threadpool_limits(thread_count):
        torch.set_num_threads(thread_count)
        start = time.perf_counter()
        expected = plain_classifier.classify_vectors(*arrays).argmax(1)
        baseline_seconds = time.perf_counter() - start
        scores = []
        subcat_seconds = measure_seconds(
            lambda: scores.append(classify_vectors(x, y, queries).scores), 1
        )
        gram_seconds = measure_seconds(
            lambda: (compute_training_gram(x), compute_cross_gram(queries, x)), 1
        )
    equal_fraction = (scores[0].argmax(1).numpy() == expected).mean()
    print(
        f"Classifier, 3564 + 1188 x 8192, threads {thread_count}: {subcat_seconds:.1f} s,"
        f" of which Gram matrices {gram_seconds:.1f} s; plain {baseline_seconds:.1f} s;"
        f" {baseline_seconds / subcat_seconds:.1f}x (target 5x);"
        f" {equal_fraction:.1%} equal predictions",
        flush=True,
    )
    assert equal_fraction > 0.98


def compare_optional_solvers():
    x, y, queries, _ = generate_vectors(10, 500, 500, 8192)
    print_times(
        "Subcategory fusion, 500 + 500 x 8192",
        subcat=measure_seconds(lambda: classify_vectors(x, y, queries)),
        portable=measure_seconds(
            lambda: classify_vectors(x, y, queries, use_fused_kernels=False), 1
        ),
        cvxpylayers=measure_seconds(lambda: classify_vectors(x, y, queries, svdd="cvxpylayers")),
    )
    members, queries = (torch.randn(188, count, 256).double() for count in (30, 1880))
    inputs = members @ members.mT, queries @ members.mT, torch.ones(188, 30, dtype=torch.bool), 6
    print_times(
        "Neighbors, 188 subcategories of 30, 1880 queries",
        gram=measure_seconds(lambda: find_nearest_members(*inputs, "gram")),
        faiss=measure_seconds(lambda: find_nearest_members(*inputs, "faiss")),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    compare_with_baseline(2)
    compare_with_baseline(1)
    with threadpool_limits(1):
        faiss.omp_set_num_threads(1)
        compare_optional_solvers()
