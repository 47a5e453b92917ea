"""`subcat predict`: classify images or their tiles, and print a row for each."""

import logging
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from subcat_torch.attributes.words import select_top_indices
from subcat_torch.cli.command import list_images
from subcat_torch.cli.output import TableWriter, format_image_error, list_ranked_columns
from subcat_torch.data.dataset import OVERLAY_SUFFIX
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageSource, compute_digest
from subcat_torch.errors import InputError
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.serialization import load_model
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.predict import predict_sources
from subcat_torch.pipeline.tiles import TilePredictions, classify_tiles
from subcat_torch.utils.manifests import write_owned_file
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_count

logger = logging.getLogger(__name__)

UNKNOWN_LABEL = "unknown"
BOX_COLUMNS = ("x", "y", "width", "height")
MAX_STEM_LENGTH = 50  # characters of up to 4 bytes, in a file name of at most 255 bytes

Row = dict[str, Any]


class PredictionTable(TableWriter):
    """A table of each image's most probable classes.

    The columns are path, LABEL, probability, error, `middle_columns`, LABEL_2, probability_2, …,
    `last_columns`.

    Args:
        label_column: LABEL, such as "predicted".
        classes: The model's class names.
        arguments: Supplies `top` and `format`.
        middle_columns: See above.
        last_columns: See above.
    """

    def __init__(
        self,
        label_column: str,
        classes: Sequence[Any],
        arguments: Namespace,
        middle_columns: Sequence[str] = (),
        last_columns: Sequence[str] = (),
    ):
        top_k = min(arguments.top, len(classes))
        ranked_columns = (list_ranked_columns(n, top_k) for n in (label_column, "probability"))
        self.classes, self.column_pairs = classes, list(zip(*ranked_columns, strict=True))
        self.error_count = 0
        first, *others = self.column_pairs
        other_columns = [column for pair in others for column in pair]
        columns = ["path", *first, "error", *middle_columns, *other_columns, *last_columns]
        super().__init__(columns, arguments.format)

    def rank_classes(self, probabilities: NDArray) -> Row:
        """Return the label and probability fields for `probabilities`, (classes,)."""
        row, indices = {}, select_top_indices(probabilities, len(self.column_pairs))
        for (label, probability), index in zip(self.column_pairs, indices, strict=True):
            row[label], row[probability] = self.classes[index], float(probabilities[index])
        return row

    def write_error(self, path: Path, error: ImageDecodeError) -> None:
        """Write the row of an unreadable image."""
        self.write_row({"path": str(path), "error": format_image_error(error, with_name=False)})
        self.error_count += 1

    def check_errors(self, image_count: int) -> None:
        """Raise InputError if any image was unreadable."""
        if self.error_count:
            images = format_count(image_count, "image")
            raise InputError(f"{self.error_count} of {images} failed; see the error column.")


def run(arguments: Namespace) -> None:
    """Run `subcat predict`."""
    paths = [image for path in arguments.paths for image in list_images(path)]
    if arguments.tile and arguments.overlays.exists() and not arguments.overlays.is_dir():
        raise InputError(f"--overlays {arguments.overlays} is a file; expected a directory.")
    runtime = Runtime.from_device(arguments.device)
    model = load_model(arguments.model, runtime, arguments.weights, arguments.range)
    classes, threshold = model.classes.tolist(), math.inf
    if arguments.unknown:
        threshold = model.classifier.get_novelty_threshold(arguments.unknown)
        if UNKNOWN_LABEL in classes:
            raise InputError(
                f"--unknown is ambiguous, as the model has a class named {UNKNOWN_LABEL};"
                " use the novelty column instead."
            )
    tile_columns = (*BOX_COLUMNS, "share") if arguments.tile else ()
    table = PredictionTable("predicted", classes, arguments, tile_columns, ["novelty"])
    if arguments.tile:
        for path in paths:
            _write_tile_predictions(model, path, table, threshold, arguments)
    else:
        write_predictions(model, paths, table, partial(_build_row, table, threshold), "Predicting")
    table.check_errors(len(paths))


def write_predictions(
    model: TextureModel,
    paths: Sequence[Path],
    table: PredictionTable,
    build_row: Callable[[Prediction], Row],
    progress_title: str,
) -> None:
    """Write each image's row as soon as it is computed. `build_row` gives all but the path."""
    title = None if sys.stdout.isatty() else progress_title  # there the rows show the progress
    results = predict_sources(model, list(map(ImageSource, paths)), title, low_latency=True)
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, ImageDecodeError):
            table.write_error(path, result)
        else:
            table.write_row({"path": str(path)} | build_row(result))


def _build_row(table: PredictionTable, novelty_threshold: float, prediction: Prediction) -> Row:
    novelty = float(prediction.novelty)
    if novelty > novelty_threshold:
        return {"predicted": UNKNOWN_LABEL, "novelty": novelty}
    row = table.rank_classes(prediction.probabilities)
    return row if math.isnan(novelty) else row | {"novelty": novelty}


def _write_tile_predictions(
    model: TextureModel,
    path: Path,
    table: PredictionTable,
    novelty_threshold: float,
    arguments: Namespace,
) -> None:
    try:
        tiles = classify_tiles(model, ImageSource(path), arguments.tile, novelty_threshold)
    except ImageDecodeError as error:
        table.write_error(path, error)
        return
    area_fractions = tiles.area_fractions.tolist()
    for window, prediction, label in zip(
        tiles.windows.tolist(), tiles.predictions, tiles.labels, strict=True
    ):
        row = {"path": str(path), "share": area_fractions[label]}
        row |= dict(zip(BOX_COLUMNS, window, strict=True))
        table.write_row(row | _build_row(table, novelty_threshold, prediction))
    _write_overlay(tiles, [*map(str, model.classes), UNKNOWN_LABEL], path, arguments.overlays)


def _write_overlay(
    tiles: TilePredictions, classes: list[str], image_path: Path, output_directory: Path
) -> None:
    from subcat_torch.report.overlay import write_overlay  # slow to import

    # Images with the same name in different directories need different overlays.
    path_id = compute_digest(os.fsencode(image_path.absolute()))[:6]
    path = output_directory / f"{image_path.stem[:MAX_STEM_LENGTH]}-{path_id}{OVERLAY_SUFFIX}"
    fractions = tiles.area_fractions
    with write_owned_file(path) as temp_path:
        write_overlay(
            tiles.preview, tiles.size, tiles.cells, tiles.labels, classes, fractions, temp_path
        )
    areas = [f"{classes[i]} {fractions[i]:.1%}" for i in (-fractions).argsort() if fractions[i]]
    logger.info(f"{image_path}: {', '.join(areas)}. Overlay: {path}")
