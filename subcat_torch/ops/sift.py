"""Dense SIFT at one scale, in two steps: pool gradients into cells, then read descriptors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.ops.device import upload
from subcat_torch.ops.dispatch import get_fused_kernels
from subcat_torch.ops.sift_geometry import CAP, CELLS, ORIENTATIONS, SiftGeometry


def pool_cells(images: Tensor, geometry: SiftGeometry, use_fused_kernels: bool = True) -> Tensor:
    """Compute the mean gradient magnitude of each cell and orientation.

    Args:
        images: Gray images (B, H, W) with sides of at least `geometry.min_side`.
        geometry: The lattice of cells.
        use_fused_kernels: Whether float32 may run on Numba or Triton. Triton's cells are scaled,
            so pass the same value to `read_descriptors`.

    Returns:
        The cells (B, rows, columns, 8).
    """
    if use_fused_kernels and (kernels := get_fused_kernels("sift", images, torch.float32)):
        return kernels.pool_cells(images.contiguous(), geometry)
    with torch.autocast(images.device.type, enabled=False):
        return _pool_maps(_compute_orientation_maps(images, geometry), geometry)


def compute_corners(images: Tensor, geometry: SiftGeometry) -> Tensor:
    """Return `geometry.compute_corners` for gray images (B, H, W), on their device."""
    height, width = images.shape[1:]
    if not torch.compiler.is_compiling():
        return upload(geometry.compute_corners(height, width), images.device)
    # NumPy would fix the image size of a traced graph.
    rows = torch.arange(geometry.count_descriptors(height), device=images.device)
    columns = torch.arange(geometry.count_descriptors(width), device=images.device)
    return (rows[:, None] * geometry.count_cells(width) + columns).flatten() * geometry.hop


def read_descriptors(
    cells: Tensor,
    corners: Tensor,
    geometry: SiftGeometry,
    contrast_floor: float,
    root: bool,
    use_fused_kernels: bool = True,
) -> Tensor:
    """Gather 4 × 4 cells for each descriptor, then L2-normalize, cap and normalize again.

    Args:
        cells: The result (B, rows, columns, 8) of `pool_cells`.
        corners: The flat lattice index (n,) of each descriptor's first cell.
        geometry: The lattice of cells.
        contrast_floor: A descriptor whose norm is at most this becomes zeros.
        root: Whether the second norm is L1 and is followed by a square root (RootSIFT).
        use_fused_kernels: Whether float32 may run on Numba or Triton.

    Returns:
        The descriptors (B, n, 128).
    """
    if use_fused_kernels and (kernels := get_fused_kernels("sift", cells, torch.float32)):
        descriptors = kernels.read_descriptors(cells, corners, geometry, contrast_floor, root)
    else:
        descriptors = _normalize_descriptors(
            _gather_cells(cells, corners, geometry), contrast_floor, root
        )
    return reorder_entries(descriptors, geometry)


def reorder_entries(descriptors: Tensor, geometry: SiftGeometry) -> Tensor:
    """Convert descriptors (..., 128) from cell-major order to the order of `geometry`."""
    if geometry.orientation_major:
        return descriptors.unflatten(-1, (-1, ORIENTATIONS)).mT.flatten(-2)
    return descriptors


def _compute_orientation_maps(images: Tensor, geometry: SiftGeometry) -> Tensor:
    from kornia.filters import spatial_gradient  # slow to import, and the fused path needs none

    def build_border_gains(length: int) -> Tensor:
        return F.pad(images.new_ones(length - 2), (1, 1), value=geometry.border_gain)

    height, width = images.shape[1:]
    dx, dy = spatial_gradient(images[:, None], mode="diff", normalized=True).unbind(2)
    dx, dy = dx * build_border_gains(width), dy * build_border_gains(height)[:, None]
    is_flat = (dx == 0) & (dy == 0)
    dx = dx.masked_fill(is_flat, 1)  # neither hypot nor atan2 has a derivative at the origin
    magnitude = torch.hypot(dx, dy).masked_fill(is_flat, 0)
    angle = torch.atan2(dy, dx) * (ORIENTATIONS / (2 * math.pi))
    distance = (angle - torch.arange(ORIENTATIONS, device=images.device)[:, None, None]).abs()
    return magnitude * (1 - torch.minimum(distance, (ORIENTATIONS - distance).abs())).clamp(min=0)


def _pool_maps(maps: Tensor, geometry: SiftGeometry) -> Tensor:
    from kornia.filters import filter2d_separable

    rows, columns = geometry.count_cells(maps.shape[2]), geometry.count_cells(maps.shape[3])
    taps = maps.new_tensor(geometry.taps)[None]
    mode = "replicate" if geometry.repeats_edges else "constant"
    padded = F.pad(maps, (len(geometry.taps) // 2,) * 4, mode)
    pooled = F.pad(filter2d_separable(padded, taps, taps, padding="valid"), (geometry.margin,) * 4)
    lattice = pooled[:, :, :: geometry.stride, :: geometry.stride][:, :, :rows, :columns]
    return lattice.permute(0, 2, 3, 1).contiguous()


def _gather_cells(cells: Tensor, corners: Tensor, geometry: SiftGeometry) -> Tensor:
    axis_offsets = torch.arange(CELLS, device=cells.device) * geometry.cell_spacing
    offsets = (axis_offsets[:, None] * cells.shape[2] + axis_offsets).flatten()
    gathered = cells.flatten(1, 2)[:, corners[:, None] + offsets]
    return (gathered * cells.new_tensor(geometry.cell_weights)[:, None]).flatten(2)


def _normalize_descriptors(raw: Tensor, contrast_floor: float, root: bool) -> Tensor:
    norm = raw.norm(dim=2, keepdim=True)
    capped = (raw / norm.clamp(min=contrast_floor)).clamp(max=CAP) * (norm > contrast_floor)
    if not root:
        return F.normalize(capped, dim=2)
    is_zero = capped == 0  # where the square root has no derivative
    return F.normalize(capped, p=1, dim=2).masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
