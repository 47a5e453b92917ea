"""Time an EM iteration on one core, against scikit-learn in float32 and in its default float64.

subcat uses float32 in both. The floor is the product that gives the logits, by itself.
Components overlap on Gaussian noise, which is subcat's worst case; `--images` adds SIFT.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from side_by_side import (
    compute_mixture_floor,
    create_timer,
    print_row,
    run_timers,
    sample_sift,
    use_one_thread,
)
from sklearn.mixture import GaussianMixture as SklearnMixture

from subcat_torch import GaussianMixture
from subcat_torch.features.gmm import apply_projection, compute_variance_floor, fit_pca, run_em_step

POINT_COUNT, DIMENSION_COUNT, COMPONENT_COUNT = 256_000, 64, 256
TOLERANCES = {"float32": 2e-2, "float64": 1e-3}  # in float32, the error is scikit-learn's


def create_sklearn_timer(points, mixture, floor, dtype):
    """Return the model and its timer, which avoids fit() and its additional E step."""
    peer = SklearnMixture(COMPONENT_COUNT, covariance_type="diag", reg_covar=floor)
    data = points.numpy().astype(dtype)

    def run_step():
        peer.weights_, peer.means_, peer.covariances_ = (p.numpy().astype(dtype) for p in mixture)
        peer.precisions_cholesky_ = peer.covariances_**-0.5
        peer._m_step(data, peer._e_step(data)[1])

    return peer, create_timer(run_step)


def compare_em_iteration(kind, points):
    mixture = GaussianMixture(COMPONENT_COUNT, iterations=3).fit(points).mixture
    floor = compute_variance_floor(points)
    peers = {dtype: create_sklearn_timer(points, mixture, floor, dtype) for dtype in TOLERANCES}
    timers = (timer for _, timer in peers.values())
    subcat_seconds, *peer_times = run_timers(
        create_timer(lambda: run_em_step(points, mixture, floor)), *timers, min_rounds=2
    )
    weights, means, variances = (part.numpy() for part in run_em_step(points, mixture, floor)[0])
    floor_seconds = compute_mixture_floor(len(points), COMPONENT_COUNT, DIMENSION_COUNT, False)
    for (dtype, (peer, _)), peer_seconds in zip(peers.items(), peer_times, strict=True):
        error = max(
            np.abs(peer.weights_ / weights - 1).max(),
            np.abs((peer.means_ - means) / np.sqrt(variances)).max(),
            # scikit-learn adds the floor to a variance, whereas subcat clamps the variance.
            np.abs((peer.covariances_ - floor).clip(floor) / variances - 1).max(),
        )
        print_row(
            f"EM iteration, {len(points):,} x {DIMENSION_COUNT} of {kind},"
            f" {COMPONENT_COUNT} components",
            subcat_seconds,
            f"scikit-learn in {dtype}",
            peer_seconds,
            "12x",
            ("arithmetic", floor_seconds),
            f"parameters within {error:.0e}",
            error < TOLERANCES[dtype],
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a directory of images, such as FMD's")
    directory = parser.parse_args().images

    use_one_thread()
    compare_em_iteration(
        "noise",
        torch.randn(POINT_COUNT, DIMENSION_COUNT) / torch.arange(1, DIMENSION_COUNT + 1) ** 0.7,
    )
    if directory:
        descriptors = sample_sift(directory, POINT_COUNT)
        compare_em_iteration(
            "SIFT", apply_projection(descriptors, fit_pca(descriptors, DIMENSION_COUNT))
        )


if __name__ == "__main__":
    main()
