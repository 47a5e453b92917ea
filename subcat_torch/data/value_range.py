"""Choose the sample values of black and white. All images of a sample type use one range."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.errors import ValueRangeError
from subcat_torch.data.pixels import (
    DecodedImage,
    find_standard_white,
    measure_level_spacing,
    subsample_pixels,
)

ValueRange = tuple[float, float]  # black, white

EIGHT_BITS: ValueRange = (0, 255)
SIXTEEN_BITS: ValueRange = (0, 65535)
HEADROOM = 1  # values up to this many range widths outside the range are not clipped
MAX_CLIPPED_FRACTION = 0.01  # of the samples, such as hot pixels, may lie beyond the headroom
MIN_FILL_FRACTION = 1 / 16  # floats that fill less of a standard range use their extremes
ISOLATED_EXTREME_GAP = 8  # times the spread of the image's other values
QUANTILE_PIXEL_COUNT = 2**16
OUTLIER_GAP = 0.25  # of the other images' spread: an image's extreme beyond this is an outlier
MIN_TRIMMED_COUNT = 3  # of two images, neither can be identified as the outlier
OUTLIER_SUFFIX = ".outliers"  # of the key for the range of training images on another scale
# The white of an 8-bit image that was scaled to 12 or 16 bits, by the spacing of its levels.
WHITE_BY_LEVEL_SPACING: dict[float, int] = {16: 4095, 256: 65535, 257: 65535}


class PixelStatistics(NamedTuple):
    """The properties of one image on which the choice of a value range depends."""

    sample_type: str  # NumPy's name for an integer type, or "float"
    white: float  # as declared, or 0
    minimum: float
    maximum: float
    quantiles: ValueRange  # at MAX_CLIPPED_FRACTION from each end
    level_spacing: float = 0
    has_profile: bool = False  # one that differs from sRGB

    @property
    def is_constant(self) -> bool:
        """Whether all samples are equal."""
        return self.minimum == self.maximum

    @classmethod
    def from_image(cls, decoded: DecodedImage) -> Self:
        """Measure an image. All 8-bit images have the same statistics."""
        values = decoded.values
        if values.dtype == np.uint8:
            return cls("uint8", 255, *EIGHT_BITS, EIGHT_BITS)
        values = _clip_isolated_extremes(values)
        subsample = subsample_pixels(values, QUANTILE_PIXEL_COUNT).astype(float)
        low, high = np.quantile(subsample, [MAX_CLIPPED_FRACTION, 1 - MAX_CLIPPED_FRACTION])
        return cls(
            sample_type="float" if values.dtype.kind == "f" else values.dtype.name,
            white=decoded.white or 0,
            minimum=float(values.min()),
            maximum=float(values.max()),
            quantiles=(float(low), float(high)),
            level_spacing=measure_level_spacing(values),
            has_profile=decoded.profile is not None,
        )


def learn_ranges(statistics: Iterable[PixelStatistics]) -> dict[str, ValueRange]:
    """Learn the value ranges for images that declare no bit depth.

    Args:
        statistics: One entry per training image.

    Returns:
        A range for each sample type other than uint8. Images far outside that range do not widen
        it; their range has the key `sample_type + OUTLIER_SUFFIX`.
    """
    images_by_type = defaultdict(list)
    for image in statistics:
        if image.sample_type != "uint8":
            images_by_type[image.sample_type].append(image)
    ranges = {}
    for sample_type, images in images_by_type.items():
        # A constant image, such as a saturated frame or an empty tile, does not reveal the scale.
        images = [image for image in images if not image.is_constant] or images
        images = [image for image in images if not image.white] or images
        ranges[sample_type] = limits = _find_covering_range(
            sample_type, *_find_common_limits(images)
        )
        if outliers := [i for i in images if not i.white and _is_far_outside(i, limits)]:
            extremes = min(i.minimum for i in outliers), max(i.maximum for i in outliers)
            ranges[sample_type + OUTLIER_SUFFIX] = _find_covering_range(sample_type, *extremes)
    return ranges


def choose_range(
    statistics: PixelStatistics,
    value_range: ValueRange | None,
    learned_ranges: Mapping[str, ValueRange],
) -> ValueRange:
    """Return the value range of one image.

    Args:
        statistics: The image's statistics.
        value_range: The `range` setting, which overrides declared and learned ranges.
        learned_ranges: The result of `learn_ranges`.

    Raises:
        ValueRangeError: The image is far outside the range, or its range is ambiguous.
    """
    if statistics.sample_type == "uint8":
        return EIGHT_BITS
    declared_range = (0, statistics.white) if statistics.white else None
    black, white = (
        value_range
        or declared_range
        or learned_ranges.get(statistics.sample_type)
        or _infer_default_range(statistics)
    )
    if not _is_far_outside(statistics, (black, white)):
        return black, white
    outlier_range = learned_ranges.get(statistics.sample_type + OUTLIER_SUFFIX)
    if not value_range and outlier_range and not _is_far_outside(statistics, outlier_range):
        return outlier_range
    raise ValueRangeError(
        f"has values from {statistics.minimum:g} to {statistics.maximum:g}, far outside the range"
        f" {black:g} to {white:g}; set range to the black and white that it was saved with"
    )


def infer_single_image_range(statistics: PixelStatistics) -> ValueRange:
    """Return the range that an image would get as the only training image."""
    return choose_range(statistics, None, learn_ranges([statistics]))


def _is_far_outside(statistics: PixelStatistics, value_range: ValueRange) -> bool:
    black, white = value_range
    margin, (low, high) = HEADROOM * (white - black), statistics.quantiles
    # A constant image has no detail that clipping could remove.
    return not statistics.is_constant and (low < black - margin or high > white + margin)


def _find_common_limits(images: Sequence[PixelStatistics]) -> ValueRange:
    """Return the minimum and the maximum that at least two images reach, excluding outliers."""
    minima = sorted(min(0, image.minimum) for image in images)
    maxima = sorted(max(0, _estimate_maximum(image)) for image in images)
    negated_minima = [-minimum for minimum in reversed(minima)]
    middle = len(images) // 2
    return (
        -_trim_maximum(negated_minima, -maxima[middle]),
        _trim_maximum(maxima, -negated_minima[middle]),
    )


def _estimate_maximum(statistics: PixelStatistics) -> float:
    """The spacing of the levels reveals the bit depth of a dark copy of an 8-bit image."""
    is_unsigned = statistics.sample_type != "float" and statistics.minimum >= 0
    implied_white = WHITE_BY_LEVEL_SPACING.get(statistics.level_spacing, 0) if is_unsigned else 0
    return statistics.white or max(statistics.maximum, implied_white)


def _trim_maximum(ascending: Sequence[float], origin: float) -> float:
    """Drop the isolated top values, and return the second largest of the rest.

    Dropping an outlier first leaves the result exactly what it would be without that image. At
    least half of the values remain. `origin` is the opposite end of the range.
    """
    count = len(ascending)
    while count >= MIN_TRIMMED_COUNT and count > len(ascending) // 2 + 1:
        second, top = ascending[count - 2 : count]
        if top - second <= OUTLIER_GAP * (second - origin):
            break
        count -= 1
    return ascending[count - 2 if count >= MIN_TRIMMED_COUNT else count - 1]


def _clip_isolated_extremes(values: NDArray) -> NDArray:
    """Clip a minimum or maximum that is far from all other values, such as a dead or hot pixel."""
    minimum, maximum = values.min(), values.max()
    is_interior = (values > minimum) & (values < maximum)
    low = float(values.min(where=is_interior, initial=maximum))
    high = float(values.max(where=is_interior, initial=minimum))
    if low >= high:  # too few levels to measure a spread
        return values
    gap = ISOLATED_EXTREME_GAP * (high - low)
    lower_bound = low if minimum < min(0, low - gap) else minimum
    upper_bound = high if maximum > max(1, high + gap) else maximum
    if (lower_bound, upper_bound) == (minimum, maximum):
        return values
    return values.clip(lower_bound, upper_bound).astype(values.dtype)


def _find_covering_range(sample_type: str, minimum: float, maximum: float) -> ValueRange:
    is_float = sample_type == "float"
    white = find_standard_white(maximum, is_float)
    if minimum >= 0 and white and not (is_float and 0 < maximum < MIN_FILL_FRACTION * white):
        return 0, white
    # Rounded outward, so that adding a few images seldom changes the range.
    return -_round_up(-minimum), _round_up(maximum)


def _round_up(value: float) -> float:
    """Round up to three significant bits. A negative value gives 0."""
    if value <= 0:
        return 0
    step = 2.0 ** (math.floor(math.log2(value)) - 2)
    return math.ceil(value / step) * step


def _infer_default_range(statistics: PixelStatistics) -> ValueRange:
    """Return the range for a sample type that no training image had, if it is unambiguous."""
    sample_type, minimum, maximum = statistics.sample_type, statistics.minimum, statistics.maximum
    if minimum >= 0 and maximum <= (sample_type == "float"):
        return 0, 1
    if sample_type == "uint16" and statistics.has_profile:  # a profile refers to the full scale
        return SIXTEEN_BITS
    if _find_covering_range(sample_type, minimum, maximum) == SIXTEEN_BITS:
        return SIXTEEN_BITS
    raise ValueRangeError(
        f"has {sample_type} values from {minimum:g} to {maximum:g}, and no training image had that"
        " type; set range to the value of white, such as 4095"
    )
