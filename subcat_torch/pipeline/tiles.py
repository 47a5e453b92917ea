"""Classify a large image tile by tile, at its full resolution."""

import math
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageSource
from subcat_torch.data.pixels import shrink_image
from subcat_torch.data.render import Views, convert_to_uint8, render_image
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.predict import (
    classify_vectors,
    decode_for_model,
    encode_sources,
    render_for_model,
)

PREVIEW_PIXELS = 2**21
MAX_TILES = 100_000


class TilePredictions(NamedTuple):
    """The T tiles of an image, row by row. Boxes are x, y, width and height."""

    size: tuple[int, int]  # the image's width and height
    windows: NDArray[np.int64]  # (T, 4): the boxes that were classified
    cells: NDArray[np.int64]  # (T, 4): each window without its overlap with previous ones
    predictions: list[Prediction]
    labels: NDArray[np.int64]  # (T): class indices; the class count stands for unknown
    preview: NDArray[np.uint8]

    @property
    def area_fractions(self) -> NDArray:
        """Each class's fraction of the area, followed by that of the unknown tiles."""
        areas, class_count = self.cells[:, 2:].prod(1), len(self.predictions[0].probabilities)
        return np.bincount(self.labels, areas / areas.sum(), class_count + 1)


def classify_tiles(
    model: TextureModel, source: ImageSource, side: int, novelty_threshold: float = math.inf
) -> TilePredictions:
    """Classify tiles of `side` pixels. One whose novelty exceeds the threshold is unknown."""
    decoded, value_range = decode_for_model(model, source)
    height, width = decoded.values.shape[:2]
    if (count := math.ceil(width / side) * math.ceil(height / side)) > MAX_TILES:
        reason = f"would give {count} tiles, more than {MAX_TILES}; use larger ones"
        raise ImageDecodeError(reason).with_source(source)
    windows, cells = compute_tile_boxes(width, height, side)

    def crop_tile(box: list[int]) -> Views:
        x, y, tile_width, tile_height = box
        tile = decoded._replace(values=decoded.values[y : y + tile_height, x : x + tile_width])
        return render_for_model(model, tile, value_range)

    results = classify_vectors(model, encode_sources(model, windows.tolist(), "Tiles", crop_tile))
    predictions = cast(list[Prediction], list(results))  # cropping cannot fail
    unknown_index = len(model.classes)
    labels = np.array(
        [unknown_index if p.novelty > novelty_threshold else p.labels for p in predictions]
    )
    shrunk = shrink_image(decoded.values, math.sqrt(PREVIEW_PIXELS / (width * height)))
    preview = convert_to_uint8(render_image(decoded._replace(values=shrunk), value_range, None))
    return TilePredictions((width, height), windows, cells, predictions, labels, preview)


def compute_tile_boxes(
    width: int, height: int, side: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the windows and cells (T, 4) of a grid. Windows at the far edges shift to fit."""
    size = np.array([width, height])
    corners = np.mgrid[:height:side, :width:side][::-1].reshape(2, -1).T
    tile_sizes = np.broadcast_to(size.clip(max=side), corners.shape)
    windows = np.c_[np.minimum(corners, size - tile_sizes), tile_sizes]
    return windows, np.c_[corners, np.minimum(tile_sizes, size - corners)]
