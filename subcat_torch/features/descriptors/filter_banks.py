"""Responses to a bank of filters as descriptors: Leung-Malik and MR8.

The filters have the constants of Varma and Zisserman's release. Each has zero mean, including the
Gaussians, and an L1 norm of 1.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.features.descriptors.windows import (
    WindowDescriptor,
    Windows,
    compute_weber_gain,
    standardize_images,
)
from subcat_torch.features.module_state import DerivedCache, disable_autocast
from subcat_torch.ops.device import upload

SUPPORT = 49
ORIENTATIONS = 6
ELONGATION = 3  # the ratio of the two deviations of an edge or bar filter

MAX_TILE_SIDE = 288  # in pixels
FFT_LENGTHS = (32, 64, 96, 112, 128, 192, 256)  # few, because spectra are cached for each pair
TILE_OVERHEAD = 8  # the call overhead of a tile, as an equivalent FFT length
MAX_FFT_STEP = 8  # for larger steps, a matrix product per window is faster
STRIP_DESCRIPTORS = 2**18
MAX_CACHED_SPECTRA = 32

type Tile = tuple[int, int, int]  # along an axis: first descriptor, descriptor count, FFT length
# Maps (function, *arguments) to function(filters, *arguments), possibly from a cache.
type FilterTransform = Callable[..., Any]

_X = np.arange(SUPPORT) - SUPPORT // 2
_Y = -_X[:, None]  # increases upward


class FilterBank(WindowDescriptor):
    """Convolutions of the standardized, symmetrically padded image, scaled by Weber's law.

    They are computed with FFTs and matrix products, because a GPU's convolution rounds to TF32.

    Args:
        filters: An even number of filters (F, 49, 49). They become the buffer `filters`.
        size: The number of entries D of a descriptor.
        step: Pixels between adjacent descriptors.
        scales: The factor on the image's size for each level.
    """

    filters: Tensor

    def __init__(self, filters: NDArray, size: int, step: int, scales: Sequence[float]):
        super().__init__(size, Windows(SUPPORT, step, padding=SUPPORT // 2), scales)
        self.register_buffer("filters", torch.tensor(filters), persistent=False)
        self._cache = DerivedCache()

    def _write_entries(self, responses: Tensor, entries: Tensor) -> None:
        """Fill `entries` (B, rows, columns, D) from complex pairs (B, F / 2, rows, columns)."""
        if torch.compiler.is_compiling():  # a write through a complex view cannot be traced
            entries.copy_(torch.view_as_real(responses).movedim(1, 3).flatten(3))
        else:
            torch.view_as_complex(entries.unflatten(3, (-1, 2))).copy_(responses.movedim(1, 3))

    def _prepare_level(self, level: Tensor) -> Tensor:
        return _pad_symmetric(_pad_symmetric(standardize_images(level), 3), 2)

    def _count_strip_rows(self, level: Tensor) -> int:
        if self.windows.step > MAX_FFT_STEP:
            return 1
        rows, columns = map(self.windows.count_windows, level.shape[2:])
        _, row_count, _ = next(self._plan_tiles(min(rows, max(1, STRIP_DESCRIPTORS // columns))))
        return row_count

    def _create_strip_function(self) -> Callable[[Tensor], Tensor]:
        filters = self.filters
        create = partial(_create_cached_transform, filters)
        is_cacheable = not filters.requires_grad and filters.dtype != torch.bfloat16
        transform = self._cache.get([filters], create) if is_cacheable else create()
        return partial(self._describe_strip, transform=transform)

    def _describe_strip(self, strip: Tensor, transform: FilterTransform | None = None) -> Tensor:
        transform = transform or partial(_transform_filters, self.filters)
        batch_size, _, height, width = strip.shape
        rows, columns = self.windows.count_windows(height), self.windows.count_windows(width)
        entries = strip.new_empty(batch_size, rows, columns, self.size)
        if self.windows.step > MAX_FFT_STEP or height == width == SUPPORT:
            self._multiply_windows(strip, transform, entries)
        else:
            self._convolve_tiles(strip, transform, entries)
        gains = compute_weber_gain(torch.linalg.vector_norm(entries, dim=3, keepdim=True))
        return entries * gains if entries.requires_grad else entries.mul_(gains)

    def _multiply_windows(self, strip: Tensor, transform: FilterTransform, entries: Tensor) -> None:
        kernels = transform(_flip_filters, strip.dtype, strip.device).flatten(1)
        with disable_autocast(strip.device):
            responses = self.windows.unfold_images(strip)[:, 0].flatten(3) @ kernels.T
        pairs = torch.view_as_complex(responses.unflatten(3, (-1, 2)))
        self._write_entries(pairs.movedim(3, 1), entries)

    def _convolve_tiles(self, strip: Tensor, transform: FilterTransform, entries: Tensor) -> None:
        step, (row_count, column_count) = self.windows.step, entries.shape[1:3]
        phases = _split_phases(strip, step)
        tiles: Iterable[tuple[Tile, Tile]]
        if torch.compiler.is_compiling():  # a single tile keeps the graph small
            tiles = [((0, row_count, phases.shape[2]), (0, column_count, phases.shape[3]))]
        else:
            tiles = product(self._plan_tiles(row_count), self._plan_tiles(column_count))
        for (top, rows, height), (left, columns, width) in tiles:
            shape = height, width
            spectra = transform(_compute_filter_spectra, step, strip.dtype, strip.device, shape)
            tile = phases[:, :, top : top + height, left : left + width]
            responses = _convolve_tile(tile, spectra)[..., :rows, :columns]
            self._write_entries(responses, entries[:, top : top + rows, left : left + columns])

    def _plan_tiles(self, count: int) -> Iterator[Tile]:
        overlap, start = (SUPPORT - 1) // self.windows.step, 0
        for length in _select_fft_lengths(count, self.windows.step):
            yield start, min(count - start, length - overlap), length
            start += length - overlap


class LeungMalik(FilterBank):
    """The responses to 48 filters: 18 edges, 18 bars, 4 Gaussians and 8 Laplacians.

    See `LocalDescriptor` for inputs and outputs.

    Args:
        step: Pixels between adjacent descriptors.
        scales: The factor on the image's size for each level.
    """

    def __init__(self, step: int = 2, scales: Sequence[float] = (1.0,)):
        super().__init__(_build_leung_malik_filters(), 48, step, scales)


class MR8(FilterBank):
    """The maximum magnitude over orientations of 3 edges and 3 bars, a Gaussian and a Laplacian.

    See `LocalDescriptor` for inputs and outputs.

    Args:
        step: Pixels between adjacent descriptors.
        scales: The factor on the image's size for each level.
    """

    def __init__(self, step: int = 2, scales: Sequence[float] = (1.0,)):
        super().__init__(_build_root_filter_set(), 8, step, scales)

    def _write_entries(self, responses: Tensor, entries: Tensor) -> None:
        pairs = torch.view_as_real(responses)
        maxima = pairs[:, :-1].abs().unflatten(1, (-1, ORIENTATIONS // 2)).amax(2)
        entries[..., :-2] = torch.maximum(*maxima.unbind(4)).movedim(1, 3)
        entries[..., -2:] = pairs[:, -1]


@cache
def _build_leung_malik_filters() -> NDArray[np.float64]:
    """Return 18 edges, 18 bars, then a Gaussian and two Laplacians at each of 4 scales."""
    deviations = [2 ** (index / 2) for index in range(1, 5)]
    filters = _build_oriented_filters(deviations[:3])
    for sigma in deviations:
        filters += [_build_gaussian(sigma), _build_laplacian(sigma), _build_laplacian(3 * sigma)]
    return _normalize_filters(filters)


@cache
def _build_root_filter_set() -> NDArray[np.float64]:
    """Return 18 edges, 18 bars, a Gaussian and a Laplacian."""
    isotropic = [_build_gaussian(10), _build_laplacian(10)]
    return _normalize_filters(_build_oriented_filters((1, 2, 4)) + isotropic)


def _build_oriented_filters(deviations: Sequence[float]) -> list[NDArray]:
    """Return first, then second derivatives of elongated Gaussians, by scale and orientation."""
    edges, bars = [], []
    for deviation in deviations:
        for angle in np.arange(ORIENTATIONS) * np.pi / ORIENTATIONS:
            major = (_X * np.cos(angle) - _Y * np.sin(angle)) / (ELONGATION * deviation)
            minor = (_X * np.sin(angle) + _Y * np.cos(angle)) / deviation
            envelope = np.exp(-(major**2 + minor**2) / 2)
            edges.append(-minor * envelope)
            bars.append((minor**2 - 1) * envelope)
    return edges + bars


def _build_gaussian(deviation: float) -> NDArray:
    return np.exp(-(_X**2 + _Y**2) / (2 * deviation**2))


def _build_laplacian(deviation: float) -> NDArray:
    return (_X**2 + _Y**2 - 2 * deviation**2) * _build_gaussian(deviation)


def _normalize_filters(filters: Sequence[NDArray]) -> NDArray[np.float64]:
    centered = np.stack(filters) - np.mean(filters, (1, 2), keepdims=True)
    return centered / np.abs(centered).sum((1, 2), keepdims=True)


def _pad_symmetric(level: Tensor, axis: int) -> Tensor:
    """Extend `axis` by the filter radius on both sides."""
    radius, length = SUPPORT // 2, level.shape[axis]
    # torch's reflection padding omits the border pixel, and cannot exceed the image's length.
    if length < radius:
        indices = torch.arange(-radius, length + radius, device=level.device) % (2 * length)
        return level.index_select(axis, torch.minimum(indices, 2 * length - 1 - indices))
    before, after = (level.narrow(axis, start, radius).flip(axis) for start in (0, -radius))
    return torch.cat([before, level, after], axis)


@lru_cache(maxsize=1024)
def _select_fft_lengths(count: int, step: int) -> tuple[int, ...]:
    """Return the cheapest tile lengths that cover `count` descriptors, in descending order."""
    overlap = (SUPPORT - 1) // step
    lengths = [n for n in reversed(FFT_LENGTHS) if overlap < n <= MAX_TILE_SIDE // step]
    # All but the last few tiles have the maximum length.
    full_count = max(0, count // (lengths[0] - overlap) - 2)
    remainder = count - full_count * (lengths[0] - overlap)
    suffixes = (tiles for n in (1, 2, 3) for tiles in combinations_with_replacement(lengths, n))
    covering = (tiles for tiles in suffixes if sum(tiles) - overlap * len(tiles) >= remainder)
    best_suffix = min(covering, key=lambda tiles: sum(tiles) + TILE_OVERHEAD * len(tiles))
    return (lengths[0],) * full_count + best_suffix


def _convolve_tile(tile: Tensor, filter_spectra: Sequence[Tensor]) -> Tensor:
    """Return the circular responses (B, F / 2, h, w) at every `step`th pixel of a tile.

    The tile and the filters are split into step² polyphase components. A response is the sum of the
    components' responses, so the inverse FFTs compute no pixel that would be discarded. Filters are
    paired as real and imaginary parts, which is faster than twice as many real FFTs.
    """
    # On real input, torch is slower to mirror half a spectrum than to compute it.
    tile_spectra = torch.fft.fft2(tile.to(filter_spectra[0].dtype), filter_spectra[0].shape[1:])
    first, *others = zip(tile_spectra[:, :, None].unbind(1), filter_spectra, strict=True)
    total = torch.mul(*first)
    for tile_spectrum, filter_spectrum in others:
        total.addcmul_(tile_spectrum, filter_spectrum)
    return torch.fft.ifft2(total, norm="forward")


def _split_phases(images: Tensor, step: int) -> Tensor:
    """Split images (B, 1, H, W) into their polyphase components (B, step², H / step, W / step)."""
    padded = F.pad(images, (0, -images.shape[3] % step, 0, -images.shape[2] % step))
    phases = padded.unfold(2, step, step).unfold(3, step, step).movedim((4, 5), (2, 3))
    return phases.flatten(1, 3)  # several times as fast as pixel_unshuffle


def _flip_filters(filters: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rotate the filters by 180°, so that a dot product with a window is their convolution."""
    return upload(filters.to(dtype), device).flip(1, 2)


def _compute_filter_spectra(
    filters: Tensor, step: int, dtype: torch.dtype, device: torch.device, shape: Sequence[int]
) -> tuple[Tensor, ...]:
    """Return the spectra (F / 2, *shape) of the paired filters for each polyphase component."""
    phases = _split_phases(_flip_filters(filters, dtype, device)[:, None], step).transpose(0, 1)
    # An inverse transform conjugates each filter's spectrum, and divides by the tile's size.
    spectra = torch.fft.ifft2(torch.complex(phases[:, ::2], phases[:, 1::2]), shape)
    return spectra.contiguous().unbind()


def _transform_filters(filters: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    return function(filters, *arguments)


def _create_cached_transform(filters: Tensor) -> FilterTransform:
    @lru_cache(maxsize=MAX_CACHED_SPECTRA)
    def transform(function: Callable[..., Any], *arguments: Any) -> Any:
        if filters.requires_grad:
            return function(filters, *arguments)
        with torch.inference_mode(False):  # autograd cannot save inference tensors
            return function(filters, *arguments)

    return transform
