"""Compare the SIFT and mixture kernels with the portable code, on one small input."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.ops import sift
from subcat_torch.ops.cuda import mixture as mixture_kernels
from subcat_torch.ops.cuda import sift as sift_kernels
from subcat_torch.ops.cuda.planes import resize_planes
from subcat_torch.ops.gmm import Mixture, MixtureStatistics, Projection
from subcat_torch.ops.ragged import PackedImages
from subcat_torch.ops.sift_geometry import SIZE, SiftGeometry

# The default settings' shapes, so that a run reuses the kernels that are compiled here.
GEOMETRY = SiftGeometry.from_convention("vlfeat", 4, 4)
COMPONENT_COUNT, DIMENSION_COUNT = 256, 64
SIDE, CONTRAST_FLOOR = 72, 1e-5
TOLERANCES = {torch.float16: 1e-2, torch.float32: 1e-3}  # relative, in the Frobenius norm


def check_kernels(device: torch.device) -> None:
    """Raise ArithmeticError if a kernel disagrees with float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(90, 80, generator=generator, dtype=torch.float64, device="cpu")
    resized = F.interpolate(image[None, None], (SIDE, SIDE), mode="bilinear", antialias=True)[0]
    corners = torch.from_numpy(GEOMETRY.compute_corners(SIDE, SIDE))
    cells = sift.pool_cells(resized, GEOMETRY, use_fused_kernels=False)
    points = sift.read_descriptors(
        cells, corners, GEOMETRY, CONTRAST_FLOOR, True, use_fused_kernels=False
    )
    basis = torch.eye(SIZE, dtype=torch.float64, device="cpu")[:, :DIMENSION_COUNT]
    projection = Projection(points[0].mean(0), basis.contiguous())
    means = (points[0] - projection.mean)[torch.arange(COMPONENT_COUNT, device="cpu") % 200] @ basis
    weights = means.new_full((COMPONENT_COUNT,), 1 / COMPONENT_COUNT)
    mixture = Mixture(weights, means, torch.full_like(means, 8 * float(means.var())))
    moments, _ = MixtureStatistics(mixture, projection, use_fused_kernels=False)(points)

    device_mixture = Mixture._make(part.to(device, torch.float32) for part in mixture)
    statistics = mixture_kernels.MixtureKernel(
        device_mixture,
        Projection._make(part.to(device, torch.float32) for part in projection),
    )
    source = PackedImages.from_sizes(
        image.to(device, torch.float32).view(-1, 1), *np.array([image.shape]).T
    )
    planes = resize_planes(source, *np.full((2, 1), SIDE))
    options = GEOMETRY, CONTRAST_FLOOR, True
    for dtype, tolerance in TOLERANCES.items():
        lattice = sift_kernels.pool_planes(planes, GEOMETRY, dtype)
        dense = sift_kernels.read_ranges(lattice, np.array([0]), np.array([len(corners)]), *options)
        sparse = sift_kernels.read_descriptors(
            lattice.values.view(cells.shape), corners.to(device), *options
        )
        _check_close(f"dense {dtype} descriptors", dense, points, tolerance)
        _check_close(f"sampled {dtype} descriptors", sparse, points, tolerance)
        actual = statistics(sparse)[0]
        _check_close(f"{dtype} counts", actual[..., 0], moments[..., 0], tolerance)
        _check_close(f"{dtype} moments", actual[..., 1:], moments[..., 1:], tolerance)
    # EM takes points that are already projected.
    projected = ((points - projection.mean) @ basis).to(device, torch.float16)
    actual = mixture_kernels.MixtureKernel(device_mixture, None)(projected)[0]
    _check_close("moments of EM", actual[..., 1:], moments[..., 1:], TOLERANCES[torch.float16])


def _check_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = float((actual.cpu() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise ArithmeticError(
            f"The {name} have a relative error of {error:.2g}; expected at most {tolerance}."
        )
