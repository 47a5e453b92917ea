"""The TIFF decoder, which interprets samples as the file's tags specify."""

from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from subcat_torch.data.color import convert_cmyk_to_srgb
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.pixels import DecodedImage, RawImage, check_dimensions

CHANNEL_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
# Any other MaxSampleValue is a statistic of the image, and would stretch its contrast.
BIT_DEPTH_MAXIMA = (2**10 - 1, 2**12 - 1, 2**14 - 1)


def decode_tiff(content: bytes) -> RawImage:
    """Decode a TIFF with one main image in gray, palette, RGB or CMYK."""
    with TiffFile(BytesIO(content)) as file:
        page: Any = file.pages.first
        check_dimensions(page.imagewidth, page.imagelength, _count_pages(file))
        if page.is_reduced and (page.subifds or len(file.pages) > 1):
            raise ImageDecodeError("starts with a preview, as raw files do; export the main image")
        color_model = _get_color_model(page)
        segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(segment_ends) > len(content):  # some codecs would pad the missing data
            raise EOFError("the file is truncated")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(planes, 0, 2).reshape(*planes.shape[1:3], -1)
        values = _apply_orientation(values, page.tags.valueof("Orientation", 1))
        image = _interpret_samples(values[..., : CHANNEL_COUNTS[color_model]], color_model, page)
        raw = RawImage(image, _read_profile(page), no_data_marker=_read_no_data_marker(page))
    extra_channels = values[..., CHANNEL_COUNTS[color_model] :]
    if extra_channels.size and page.extrasamples and page.extrasamples[0] in ALPHA_TYPES:
        premultiplied = page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA
        return raw._replace(alpha=extra_channels[..., 0], premultiplied=premultiplied)
    return raw


def _read_profile(page: Any) -> bytes | None:
    return page.iccprofile if isinstance(page.iccprofile, bytes) else None


def _read_no_data_marker(page: Any) -> float | None:
    """Return the GDAL_NODATA value, unless `_interpret_samples` maps samples to other values."""
    is_mapped = page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED) or (
        page.bitspersample < 8
    )
    try:
        marker = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return None
    if page.photometric == PHOTOMETRIC.MINISWHITE and page.dtype == np.uint8:
        return 255 - marker
    return None if is_mapped else marker


def _count_pages(file: TiffFile) -> int:
    """Previews and masks do not count. ImageJ writes a large stack as one page and a count."""
    pages: Any = file.pages
    has_other_pages = any(not (page.is_reduced or page.is_mask) for page in pages[1:3]) or any(
        page.shape == pages.first.shape and not page.is_mask for page in pages[1:]
    )
    series_length = file.series[0].size // pages.first.size
    return max(1 + has_other_pages, pages.first.imagedepth, series_length)


def _get_color_model(page: Any) -> PHOTOMETRIC:
    if page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG:
        return PHOTOMETRIC.RGB  # the codec converts it
    if page.photometric not in CHANNEL_COUNTS or page.dtype is None or page.dtype.kind == "c":
        raise ImageDecodeError(
            "is a TIFF in neither gray, palette, RGB nor CMYK; save it in one of these color models"
        )
    extra_count = page.samplesperpixel - CHANNEL_COUNTS[page.photometric]
    padding_count = page.photometric == PHOTOMETRIC.RGB  # RGB may have an unused fourth sample
    if extra_count > max(padding_count, sum(extra in ALPHA_TYPES for extra in page.extrasamples)):
        raise ImageDecodeError(f"has {page.samplesperpixel} channels; save it as gray or RGB")
    return page.photometric


def _interpret_samples(values: NDArray, color_model: PHOTOMETRIC, page: Any) -> DecodedImage:
    if color_model == PHOTOMETRIC.PALETTE:
        palette = page.colormap.T  # 16-bit by the standard, but some programs write 8 bits
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return DecodedImage(palette[values[..., 0]])
    if color_model == PHOTOMETRIC.SEPARATED:
        cmyk = values if values.dtype == np.uint8 else (values >> 8).astype(np.uint8)
        image = Image.frombytes("CMYK", cmyk.shape[1::-1], cmyk.tobytes())
        return DecodedImage(convert_cmyk_to_srgb(image, _read_profile(page)))
    inverted, bits = color_model == PHOTOMETRIC.MINISWHITE, page.bitspersample
    if bits <= 8 and values.dtype.kind in "bu":
        values = values if bits == 8 else (values * (255 / (2**bits - 1))).round().astype(np.uint8)
        return DecodedImage(255 - values if inverted else values)
    if values.dtype.kind == "u" and bits < 8 * values.itemsize:
        return DecodedImage(values, 2**bits - 1, inverted)
    white = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    is_bit_depth = values.dtype.kind == "u" and white in BIT_DEPTH_MAXIMA and values.max() <= white
    return DecodedImage(values, white if is_bit_depth else None, inverted)


def _apply_orientation(values: NDArray, orientation: int) -> NDArray:
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        values = values[:, ::-1]
    return values[::-1] if orientation in (3, 4, 7, 8) else values
