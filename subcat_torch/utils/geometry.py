"""Image geometry that file decoding and the tensor model must agree on."""

# A thinner strip would shrink below a descriptor's size, and be enlarged again without bound.
MAX_ASPECT_RATIO = 4096
MOSAIC_GRID = 3  # patches along each side of a full-resolution mosaic


def compute_mosaic_indices(length: int, count: int) -> list[int]:
    """Return `count` of `length` indices, in MOSAIC_GRID runs with equal gaps around them."""
    count = min(length, count)
    return [
        index + (index * MOSAIC_GRID // count + 1) * (length - count) // (MOSAIC_GRID + 1)
        for index in range(count)
    ]
