"""Gray conversion and resizing for dense SIFT's pyramid. torch's are slower than SIFT itself."""

import numpy as np
from numpy.typing import NDArray

from subcat_torch.ops.cpu.simd import inner, kernel, load, reduce_sum, splat

f32 = np.float32
LANES = 8


def resize_images(images: NDArray, size: tuple[int, int]) -> NDArray:
    """Resize gray images (B, H, W) as `F.interpolate(mode="bilinear", antialias=True)` does."""
    if size == images.shape[1:]:
        return images
    levels = np.empty((len(images), *size), f32)
    resize_into(images, levels)
    return levels


@kernel
def convert_bytes_to_gray(pixels: NDArray, weights: tuple[f32, f32, f32]) -> NDArray:
    """Return the weighted sums (n) of interleaved uint8 channels (3n)."""
    gray = np.empty(len(pixels) // 3, f32)
    for i in range(len(gray)):
        red, green, blue = f32(pixels[3 * i]), f32(pixels[3 * i + 1]), f32(pixels[3 * i + 2])
        gray[i] = red * weights[0] + green * weights[1] + blue * weights[2]
    return gray


@kernel
def resize_into(images: NDArray, levels: NDArray) -> None:
    """Filter vertically first: that pass vectorizes over rows and reduces their number."""
    height, width = images.shape[1:]
    row_starts, row_weights = _build_triangle_filters(height, levels.shape[1])
    column_starts, column_weights = _build_triangle_filters(width, levels.shape[2])
    tap_count = column_weights.shape[1]
    row_buffer = np.empty(width + tap_count, f32)
    for index in range(len(images)):
        for row in range(len(row_starts)):
            for x in range(len(row_buffer)):
                row_buffer[x] = 0
            for tap in range(min(row_weights.shape[1], height - row_starts[row])):
                weight = row_weights[row, tap]
                if weight > 0:
                    source = images[index, row_starts[row] + tap]
                    for x in range(width):
                        row_buffer[x] += weight * source[x]
            output = levels[index, row]
            for column in range(len(column_starts)):
                start, weight_offset, sums = (
                    column_starts[column],
                    column * tap_count,
                    splat(0, LANES),
                )
                for tap in range(0, tap_count, LANES):
                    weights = load(column_weights, weight_offset + tap, LANES)
                    sums = sums + load(row_buffer, start + tap, LANES) * weights
                output[column] = reduce_sum(sums)


@inner
def _build_triangle_filters(length: int, size: int) -> tuple[NDArray, NDArray]:
    """Return the first source pixel and the zero-padded weights of each of `size` outputs."""
    scale = f32(length / size)
    radius = max(scale, f32(1))
    starts = np.empty(size, np.int64)
    weights = np.empty((size, (int(2 * radius) // LANES + 1) * LANES), f32)
    for index in range(size):
        center = scale * f32(index + 0.5)  # rounded as torch rounds it
        starts[index], weight_sum = max(0, int(center - radius + 0.5)), 0.0
        for tap in range(weights.shape[1]):
            pixel = starts[index] + tap
            weight = max(0.0, radius - abs(pixel + 0.5 - center)) if pixel < length else 0.0
            weights[index, tap], weight_sum = weight, weight_sum + weight
        for tap in range(weights.shape[1]):
            weights[index, tap] /= weight_sum
    return starts, weights
