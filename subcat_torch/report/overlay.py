"""Draw an image with each tile tinted by its predicted class, above a legend."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from subcat_torch.report.text import (
    escape_character,
    escape_unprintable,
    format_percent,
    format_quantity,
)
from subcat_torch.utils.files import write_atomically

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

# All lengths are in pixels of the output.
MIN_LONG_SIDE, MAX_LONG_SIDE = 960, 1600
MIN_SHORT_SIDE = 48  # a narrower image is stretched
TINT_OPACITY = 0.55
MAJORITY_TINT_OPACITY = 0.3  # for a class with over half the area, to emphasize the others
BORDER_WIDTH = 4
MIN_OUTLINED_TILE_SIDE = 14  # borders would cover a smaller tile, so rare ones get a ring instead
MAX_RING_COUNT = 40
RING_RADIUS = 16
MAX_UNNUMBERED_CLASSES = 12  # more colors are hard to distinguish
NUMBER_RADIUS = 20  # of the area that a region needs for its number
NUMBER_GRID_STEP = 4

# Okabe and Ito's palette, which readers with color blindness can distinguish.
BASE_COLORS = (
    *((0, 114, 178), (230, 159, 0), (0, 158, 115)),
    *((204, 121, 167), (213, 94, 0), (86, 180, 233)),
)
CHANNEL_LEVELS = range(15, 256, 20)
# In CIELAB. A tint must be visible on a gray texture.
LIGHTNESS_RANGE = (32, 90)
MIN_CHROMA = 28

MAX_LEGEND_ENTRIES = 48
MIN_COLUMN_WIDTH = 310
ROW_HEIGHT = 32
LEGEND_MARGIN = 14
SWATCH_SIDE = 22
SPACING = 10
TEXT_COLOR, MUTED_TEXT_COLOR = (31, 38, 40), (101, 112, 115)

FONT_SIZE = 18
# No dependency ships a font for every script, so Pillow searches the system's fonts for these.
FONT_FILES = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "LiberationSans-Regular.ttf"),  # Linux
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "DroidSansFallbackFull.ttf"),
    *(f"NotoSans{script}-Regular.ttf" for script in ("Arabic", "Hebrew", "Devanagari", "Thai")),
    "Arial Unicode.ttf",  # macOS
    *("segoeui.ttf", "msyh.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),  # Windows
)
UNASSIGNED_CHARACTER = "\U0010fffd"  # renders as a font's missing-glyph symbol
MIN_CHARACTER_PAIR_WIDTH = 8


def write_overlay(
    image: NDArray[np.uint8],
    size: tuple[int, int],
    boxes: NDArray[np.integer],
    predicted: NDArray[np.integer],
    classes: Sequence[str],
    area_fractions: NDArray[np.floating],
    path: Path,
) -> None:
    """Write a PNG of `image` with its tiles tinted by class, above a legend.

    Args:
        image: RGB pixels of shape (H, W, 3), which may be a downscaled copy of the original.
        size: Width and height of the original.
        boxes: (T, 4) x, y, width and height of tiles that partition the original.
        predicted: (T,) indices into `classes`.
        classes: The C class names.
        area_fractions: (C,) each class's fraction of the area.
        path: The output file.
    """
    labels = np.unique(predicted)
    labels = labels[np.argsort(-area_fractions[labels], kind="stable")]
    width, height = _compute_output_size(size, len(labels))
    corners = _scale_boxes_to_corners(boxes, size, (width, height))
    label_map = _rasterize_tiles(corners, predicted, width, height)
    colors = generate_class_colors(len(classes))
    tinted = _tint_image(image, label_map, colors, area_fractions)

    tile_sides = (corners[:, 2:] - corners[:, :2]).min(1)
    if tile_sides.max() >= MIN_OUTLINED_TILE_SIDE:
        _draw_region_borders(tinted, label_map, colors)
    canvas_width = max(width, MIN_LONG_SIDE)
    canvas_height = height + _compute_legend_height(len(labels), canvas_width)
    canvas = Image.new("RGB", (canvas_width, canvas_height), "white")
    canvas.paste(Image.fromarray(tinted))
    draw = ImageDraw.Draw(canvas)
    for tile in _select_ringed_tiles(predicted, tile_sides):
        _draw_ring(draw, corners[tile], colors[predicted[tile]])

    names = [str(name) for name in classes]
    if len(classes) > MAX_UNNUMBERED_CLASSES:
        names = [f"[{number}] {name}" for number, name in enumerate(names, 1)]
        for label in labels[:MAX_LEGEND_ENTRIES] if len(labels) > 1 else ():
            _draw_class_number(draw, label_map, label)
    canvas.paste(_draw_legend(labels, names, area_fractions, colors, canvas_width), (0, height))
    with write_atomically(path) as temporary_path:
        canvas.save(temporary_path, "PNG", compress_level=3)


def generate_class_colors(class_count: int) -> NDArray[np.uint8]:
    """Return RGB colors of shape (class_count, 3), each of which depends only on its index.

    After `BASE_COLORS`, each color is the farthest from all previous ones in CIELAB.
    """
    candidates = np.array([*BASE_COLORS, *product(CHANNEL_LEVELS, repeat=3)], np.uint8)
    lab = cv2.cvtColor(candidates[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
    lightness, chroma = lab[:, 0], np.hypot(*lab.T[1:])
    is_usable = (lightness == lightness.clip(*LIGHTNESS_RANGE)) & (chroma >= MIN_CHROMA)
    distances, selected = np.where(is_usable, np.inf, -1), []
    for index in range(min(class_count, int(is_usable.sum()))):
        selected.append(index if index < len(BASE_COLORS) else int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(lab - lab[selected[-1]], axis=1))
    return candidates[np.resize(selected, class_count)]


def _compute_output_size(size: tuple[int, int], entry_count: int) -> tuple[int, int]:
    max_height = MAX_LONG_SIDE - _compute_legend_height(entry_count, MIN_LONG_SIDE)
    scale = min(np.clip(max(size), MIN_LONG_SIDE, MAX_LONG_SIDE) / max(size), max_height / size[1])
    width, height = (max(round(side * scale), MIN_SHORT_SIDE) for side in size)
    return width, height


def _scale_boxes_to_corners(
    boxes: NDArray, size: tuple[int, int], output_size: tuple[int, int]
) -> NDArray:
    """Return left, top, right and bottom. Shared edges round equally, so no gaps appear."""
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return np.rint(corners * np.tile(np.divide(output_size, size), 2)).astype(np.int64)


def _rasterize_tiles(
    corners: NDArray, predicted: NDArray, width: int, height: int
) -> NDArray[np.int32]:
    """Return each pixel's class, as the 2D cumulative sum of differences at the tiles' corners."""
    left, top, right, bottom = corners.T
    differences = np.zeros((height + 1, width + 1), np.int32)
    for y, x, sign in ((top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)):
        np.add.at(differences, (y, x), sign * predicted.astype(np.int32))
    return differences.cumsum(0, np.int32).cumsum(1, np.int32)[:-1, :-1]


def _tint_image(
    image: NDArray, label_map: NDArray, colors: NDArray, area_fractions: NDArray
) -> NDArray:
    # The image's colors would shift the tints away from those of the legend.
    gray = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    interpolation = cv2.INTER_AREA if gray.size > label_map.size else cv2.INTER_CUBIC
    gray = cv2.resize(gray, label_map.shape[::-1], interpolation=interpolation)
    opacity = np.where(area_fractions > 0.5, MAJORITY_TINT_OPACITY, TINT_OPACITY)[:, None, None]
    lookup_table = opacity * colors[:, None] + (1 - opacity) * np.arange(256)[:, None]
    return lookup_table.round().astype(np.uint8)[label_map, gray]


def _draw_region_borders(image: NDArray, label_map: NDArray, colors: NDArray) -> None:
    def compute_boundary_mask(radius: int) -> NDArray[np.bool_]:
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        return cv2.morphologyEx(label_map.astype(np.float32), cv2.MORPH_GRADIENT, kernel) > 0

    border = compute_boundary_mask(BORDER_WIDTH)
    image[border] = colors[label_map[border]]
    image[compute_boundary_mask(1)] = 255


def _select_ringed_tiles(predicted: NDArray, tile_sides: NDArray) -> NDArray:
    """Return the small tiles of the rarest classes that fit entirely within `MAX_RING_COUNT`."""
    tile_counts = np.bincount(predicted)
    minority_labels = np.argsort(tile_counts, kind="stable")[:-1]
    rare_labels = minority_labels[tile_counts[minority_labels].cumsum() <= MAX_RING_COUNT]
    return np.flatnonzero(np.isin(predicted, rare_labels) & (tile_sides < MIN_OUTLINED_TILE_SIDE))


def _draw_ring(draw: ImageDraw.ImageDraw, corners: NDArray, color: NDArray) -> None:
    center, rgb = ((corners[:2] + corners[2:] - 1) / 2).tolist(), tuple(color.tolist())
    draw.circle(center, RING_RADIUS + 2, outline="white", width=BORDER_WIDTH + 4)
    draw.circle(center, RING_RADIUS, outline=rgb, width=BORDER_WIDTH)
    draw.circle(center, 2, rgb)  # the tile itself may be smaller than a pixel


def _draw_class_number(draw: ImageDraw.ImageDraw, label_map: NDArray, label: int) -> None:
    """Draw the class's number at its point farthest from a boundary, if the number fits there."""
    mask = np.pad(label_map[::NUMBER_GRID_STEP, ::NUMBER_GRID_STEP] == label, 1).astype(np.uint8)
    _, distance, _, location = cv2.minMaxLoc(cv2.distanceTransform(mask, cv2.DIST_L2, 3))
    if distance * NUMBER_GRID_STEP >= NUMBER_RADIUS:
        x, y = ((coordinate - 1) * NUMBER_GRID_STEP for coordinate in location)
        text, font = _fit_text(str(label + 1), math.inf)
        draw.text((x, y), text, TEXT_COLOR, font, "mm", stroke_width=3, stroke_fill="white")


def _compute_legend_height(entry_count: int, width: int) -> int:
    cell_count = min(entry_count, MAX_LEGEND_ENTRIES + 1)
    row_count = math.ceil(cell_count / _count_legend_columns(entry_count, width))
    return 2 * LEGEND_MARGIN + ROW_HEIGHT * row_count


def _count_legend_columns(entry_count: int, width: int) -> int:
    return max(1, min(entry_count, (width - 2 * LEGEND_MARGIN) // MIN_COLUMN_WIDTH))


def _draw_legend(
    labels: NDArray, names: Sequence[str], area_fractions: NDArray, colors: NDArray, width: int
) -> Image.Image:
    """List `labels` in order. After `MAX_LEGEND_ENTRIES`, one entry sums up the remainder."""
    listed, remainder = labels[:MAX_LEGEND_ENTRIES], labels[MAX_LEGEND_ENTRIES:]
    entries = [(names[c], area_fractions[c], tuple(colors[c].tolist())) for c in listed]
    if len(remainder):
        name = format_quantity(len(remainder), "other class", "other classes")
        entries.append((name, np.sum(area_fractions[remainder]), (255, 255, 255)))

    legend = Image.new("RGB", (width, _compute_legend_height(len(labels), width)), "white")
    draw, column_count = ImageDraw.Draw(legend), _count_legend_columns(len(labels), width)
    column_width, number_font = (width - 2 * LEGEND_MARGIN) // column_count, _select_font("0")
    for index, (name, fraction, color) in enumerate(entries):
        row, column = divmod(index, column_count)
        x = LEGEND_MARGIN + column * column_width
        y = LEGEND_MARGIN + row * ROW_HEIGHT + ROW_HEIGHT // 2
        swatch = x, y - SWATCH_SIDE // 2, x + SWATCH_SIDE, y + SWATCH_SIDE // 2
        draw.rounded_rectangle(swatch, 4, color)
        percentage = format_percent(fraction, 1)
        max_width = column_width - SWATCH_SIDE - 4 * SPACING - number_font.getlength(percentage)
        text, font = _fit_text(name, max_width)
        draw.text((x + SWATCH_SIDE + SPACING, y), text, TEXT_COLOR, font, "lm")
        percentage_x = x + SWATCH_SIDE + 2 * SPACING + font.getlength(text)
        draw.text((percentage_x, y), percentage, MUTED_TEXT_COLOR, number_font, "lm")
    return legend


def _fit_text(text: str, max_width: float) -> tuple[str, Font]:
    """Return `text` truncated to `max_width`, and a font for it.

    Characters without a glyph are escaped, so that different names remain distinguishable.
    """
    text = escape_unprintable(text)
    font = _select_font(text)
    missing = _find_missing_glyphs(font, text)
    text = "".join(escape_character(c) if c in missing else c for c in text)
    if font.getlength(text) <= max_width:
        return text, font
    # Remove the middle, because long names often differ only at their ends.
    for length in range(min(len(text) // 2, int(max_width) // MIN_CHARACTER_PAIR_WIDTH), 0, -1):
        if font.getlength(truncated := f"{text[:length]}...{text[-length:]}") <= max_width:
            return truncated, font
    return "...", font


def _select_font(text: str) -> Font:
    candidates = []
    for font in filter(None, map(_load_font, FONT_FILES)):
        if not _find_missing_glyphs(font, text):
            return font
        candidates.append(font)
    candidates.append(ImageFont.load_default(FONT_SIZE))
    return min(candidates, key=lambda font: len(_find_missing_glyphs(font, text)))


@cache
def _load_font(filename: str) -> Font | None:
    with suppress(OSError):
        return ImageFont.truetype(filename, FONT_SIZE)
    return None


def _find_missing_glyphs(font: Font, text: str) -> set[str]:
    missing_glyph = bytes(font.getmask(UNASSIGNED_CHARACTER))
    return {c for c in set(text) if not c.isascii() and bytes(font.getmask(c)) == missing_glyph}
