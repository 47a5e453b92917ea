"""Time each local descriptor against SciPy, scikit-image or scikit-learn, all on one thread.

Both sides start from 8-bit RGB and end with normalized descriptors. SciPy filters by FFT in
float32, far faster than scipy.ndimage at this support, and the filters' spectra are not timed.
The filter banks' floor is the operations of their products and inverse FFTs; the others' is
writing their descriptors to cache.
"""

import argparse
import math
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from common import copy_as_float64
from scipy import fft
from side_by_side import (
    SIZES,
    compute_mixture_floor,
    create_image,
    create_timer,
    encode_blocks,
    measure_product_rate,
    measure_write_rate,
    print_row,
    run_timers,
    use_one_thread,
)
from skimage.feature import local_binary_pattern
from sklearn.feature_extraction.image import extract_patches_2d

from subcat_torch import FisherEncoder
from subcat_torch.features.descriptors.filter_banks import MR8, SUPPORT, FilterBank, LeungMalik
from subcat_torch.features.descriptors.lbp import InvariantLBP, UniformLBP
from subcat_torch.features.descriptors.patches import Patches
from subcat_torch.features.descriptors.pyramid import LUMA

TOLERANCE = 1e-3
MAX_PATCH_PIXELS = 2**21  # above it, scikit-learn's patches would take gigabytes


def convert_to_gray(rgb):
    return rgb.astype(np.float32) @ np.array(LUMA, np.float32)


def standardize_gray(rgb):
    pixels = convert_to_gray(rgb)
    return (pixels - pixels.mean()) / pixels.std()


def apply_weber_normalization(vectors):
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(1e-12)[:, None]
    return vectors * (np.log1p(norms / 0.03) / norms)


def create_scipy_bank(bank, size, with_maximum):
    size = [length + SUPPORT - 1 for length in size]
    shape = [fft.next_fast_len(length, real=True) for length in size]
    spectra = [fft.rfft2(kernel, shape) for kernel in bank.astype(np.float32)]
    valid = tuple(slice(SUPPORT - 1, length, 2) for length in size)

    def compute_descriptors(rgb):
        image = fft.rfft2(np.pad(standardize_gray(rgb), SUPPORT // 2, "symmetric"), shape)
        responses = np.stack([fft.irfft2(image * f, shape)[valid].ravel() for f in spectra])
        if with_maximum:
            responses = np.vstack([np.abs(responses[:36]).reshape(6, 6, -1).max(1), responses[36:]])
        return apply_weber_normalization(responses.T)

    return compute_descriptors


def extract_gray_patches(rgb, side):
    return apply_weber_normalization(
        extract_patches_2d(standardize_gray(rgb), (side, side)).reshape(-1, side**2)
    )


def extract_color_patches(rgb):
    return extract_patches_2d(rgb / np.float32(255), (3, 3)).reshape(-1, 27)


def compute_histograms(labels, bins, margin, step):
    """Return histograms over cells of 8 × 8 pixels, summed from squares of side `step`."""
    valid = labels[margin:-margin, margin:-margin].astype(np.intp)
    rows, columns = (length // step for length in valid.shape)
    y, x = np.ogrid[: rows * step, : columns * step]
    index = valid[: rows * step, : columns * step] + (y // step * columns + x // step) * bins
    counts = np.bincount(index.ravel(), minlength=rows * columns * bins).astype(np.uint8)
    counts, cell_steps = counts.reshape(rows, columns, bins), 8 // step
    counts = sum(counts[first : rows - cell_steps + 1 + first] for first in range(cell_steps))
    counts = sum(counts[:, first : columns - cell_steps + 1 + first] for first in range(cell_steps))
    return counts.reshape(-1, bins) / np.float32(64)


def compute_invariant_lbp(rgb):
    pixels = convert_to_gray(rgb)
    circles = [(p + 2, local_binary_pattern(pixels, p, p // 8, "uniform")) for p in (8, 16, 24)]
    return np.hstack([compute_histograms(labels, bins, 3, 8) for bins, labels in circles])


def compute_uniform_lbp(rgb):
    return compute_histograms(
        local_binary_pattern(convert_to_gray(rgb), 8, 1, "nri_uniform"), 59, 1, 2
    )


def list_comparisons(size):
    yield (
        "lm",
        LeungMalik(),
        create_scipy_bank(LeungMalik().filters.numpy(), size, with_maximum=False),
        "SciPy",
    )
    yield "mr8", MR8(), create_scipy_bank(MR8().filters.numpy(), size, with_maximum=True), "SciPy"
    yield "lbp", InvariantLBP(), compute_invariant_lbp, "scikit-image"
    yield "lbp_vq", UniformLBP(), compute_uniform_lbp, "scikit-image"
    if math.prod(size) < MAX_PATCH_PIXELS:
        yield "patch3", Patches(3), partial(extract_gray_patches, side=3), "scikit-learn"
        yield "patch7", Patches(7), partial(extract_gray_patches, side=7), "scikit-learn"
        yield "patch3_rgb", Patches(3, rgb=True), extract_color_patches, "scikit-learn"


def compute_agreement(descriptor, image, expected):
    """Return the fraction of equal entries. In scikit-image, rounding decides LBP's ties."""
    actual = descriptor(image)[0].numpy()
    if isinstance(descriptor, Patches):  # its entries are in column-major order
        side = descriptor.windows.support
        actual = actual.reshape(len(actual), side, side, -1).swapaxes(1, 2).reshape(actual.shape)
    return np.mean(np.abs(actual - expected) < TOLERANCE)


def compute_floor(descriptor, size):
    count = descriptor.count(*size)
    if not isinstance(descriptor, FilterBank):
        return "memory", count * descriptor.size / measure_write_rate()
    pairs = 19 if isinstance(descriptor, MR8) else 24
    operations = pairs * count * (5 * math.log2(min(count, 2**14)) + 8 * descriptor.windows.step**2)
    return "arithmetic", operations / (2 * measure_product_rate())


def compare_with_peer(name, descriptor, peer_function, peer, image):
    rgb, size, outputs = image[0].permute(1, 2, 0).numpy(), image.shape[2:], {}
    subcat_seconds, peer_seconds = run_timers(
        create_timer(lambda: sum(1 for _ in descriptor.blocks(image))),
        create_timer(lambda: outputs.update(last=peer_function(rgb))),
        min_rounds=3 if math.prod(size) < MAX_PATCH_PIXELS else 1,
    )
    equal_fraction = compute_agreement(descriptor, image, outputs["last"])
    title, floor = f"{name}, {size[1]} x {size[0]}", compute_floor(descriptor, size)
    is_lbp = peer == "scikit-image"
    target, is_match = (
        None if peer == "scikit-learn" else "3x",
        equal_fraction > (0.9 if is_lbp else 0.999),
    )
    print_row(
        title,
        subcat_seconds,
        peer,
        peer_seconds,
        target,
        floor,
        f"{equal_fraction:.2%} of the entries agree",
        is_match,
    )


def measure_fisher_vector(name, descriptor, images):
    """Time a feature of the classic preset. It has no peer, so it is checked against float64."""
    samples = descriptor(images[-1])[0]
    encoder = FisherEncoder.fit(samples, 128, iterations=5)
    reference = copy_as_float64(encoder)
    for image in images:
        size = image.shape[2:]
        (subcat_seconds,) = run_timers(
            create_timer(lambda i=image: encode_blocks(encoder, descriptor.blocks(i)))
        )
        cosine = (
            reference(descriptor(image.double() / 255))[0] @ encoder(descriptor(image))[0].double()
        )
        mixture_seconds = compute_mixture_floor(
            descriptor.count(*size), 128, descriptor.size, False, descriptor.size
        )
        floor = "arithmetic", mixture_seconds + compute_floor(descriptor, size)[1]
        title = f"{name} to a Fisher vector, 128 components, {size[1]} x {size[0]}"
        print_row(
            title,
            subcat_seconds,
            None,
            0,
            None,
            floor,
            f"cosine {cosine:.6f} to float64",
            cosine > 0.999,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a directory of photographs; else noise")
    parser.add_argument("--quick", action="store_true", help="skip 12 megapixels")
    arguments = parser.parse_args()

    use_one_thread()
    warnings.filterwarnings("ignore", "Applying `local_binary_pattern`")
    images = [create_image(arguments.images, size) for size in SIZES]
    for image in images[: -1 if arguments.quick else None]:
        for comparison in list_comparisons(image.shape[2:]):
            compare_with_peer(*comparison, image)
    measure_fisher_vector("mr8 at step 3", MR8(3, (1, 0.5)), images[:-1])
    measure_fisher_vector("patch5 at step 3", Patches(5, False, 3, (1, 0.5, 0.25)), images[:-1])


if __name__ == "__main__":
    main()
