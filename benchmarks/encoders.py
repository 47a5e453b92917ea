"""Time the codebook encoders and the χ² kernel against faiss and scikit-learn, all on one thread.

The peers only find the nearest words, which dominates any encoder; subcat's time is the complete
encoding. The encoders' floor is the product of descriptors and words, and χ²'s a division per term.
"""

import faiss
import numpy as np
import torch
from side_by_side import (
    create_timer,
    encode_blocks,
    measure_product_rate,
    print_row,
    run_timers,
    use_one_thread,
)
from sklearn.metrics import pairwise_distances_argmin
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.neighbors import NearestNeighbors

from subcat_torch.features.codebook_encoders import Vocabulary
from subcat_torch.heads.kernels import Kernel
from subcat_torch.model.factory import POOLING_KINDS
from subcat_torch.ops.nearest import CenterSearch

DESCRIPTOR_COUNT = 6144
ENCODER_CASES = (("bovw", 4096, 1), ("vlad", 512, 1), ("llc", 10_000, 5), ("kcb", 10_000, 5))


def compare_encoder(kind, size, nearest):
    points, words = torch.randn(DESCRIPTOR_COUNT, 128), torch.randn(size, 128)
    vocabulary = Vocabulary(words, torch.tensor(10.0), torch.zeros(128))
    encoder = POOLING_KINDS[kind].encoder_class(vocabulary, True, nearest)
    x, y = points.numpy(), words.numpy()
    search = NearestNeighbors(n_neighbors=nearest, algorithm="brute").fit(y)
    peers = {
        "faiss": lambda: faiss.knn(x, y, nearest),
        "scikit-learn": lambda: (
            search.kneighbors(x) if nearest > 1 else pairwise_distances_argmin(x, y)
        ),
    }
    subcat_timer = create_timer(lambda: encode_blocks(encoder, points[None].split(3072, 1)))
    subcat_seconds, *peer_times = run_timers(
        subcat_timer, *map(create_timer, peers.values()), min_rounds=3
    )
    peer_seconds, peer = min(zip(peer_times, peers, strict=True))
    equal_fraction = np.mean(CenterSearch(words)(points, nearest).numpy() == peers["faiss"]()[1])
    floor = words.numel() * DESCRIPTOR_COUNT / measure_product_rate()
    print_row(
        f"{kind}, {size} words, {DESCRIPTOR_COUNT} descriptors",
        subcat_seconds,
        peer,
        peer_seconds,
        "2x, or 70% of the matrix-product rate",
        ("arithmetic", floor),
        f"{floor / subcat_seconds:.0%} of that rate; {equal_fraction:.2%} of the words agree",
        equal_fraction > 0.999,
    )


def measure_division_rate():
    x, y, quotients = 1 + torch.rand(3, 2**15)
    timer = create_timer(lambda: [torch.div(x, y, out=quotients) for _ in range(100)])
    return 100 * len(x) / run_timers(timer)[0]


def compare_chi2(rows, size):
    queries, train_vectors = torch.nn.functional.normalize(
        torch.rand(2, rows, size) ** 4, p=1, dim=2
    )
    subcat_seconds, peer_seconds = run_timers(
        # A new kernel for each call, so that the time includes transforming the training vectors.
        create_timer(lambda: Kernel("chi2", train_vectors)(queries)),
        create_timer(lambda: additive_chi2_kernel(queries.numpy(), train_vectors.numpy())),
        min_rounds=2,
    )
    expected = 1 + additive_chi2_kernel(queries[:9].numpy(), train_vectors.numpy()) / 2
    error = np.abs(Kernel("chi2", train_vectors)(queries[:9])[0].numpy() - expected).max()
    title, floor = (
        f"χ², {rows} x {rows} x {size}",
        ("arithmetic", rows**2 * size / measure_division_rate()),
    )
    print_row(
        title,
        subcat_seconds,
        "scikit-learn",
        peer_seconds,
        "3x",
        floor,
        f"within {error:.0e}",
        error < 1e-4,
    )


if __name__ == "__main__":
    use_one_thread()
    for case in ENCODER_CASES:
        compare_encoder(*case)
    for shape in ((50, 54), (1000, 54), (3000, 54), (500, 4096)):
        compare_chi2(*shape)
