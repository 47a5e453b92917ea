"""Write the HTML report of a fit or an experiment."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from subcat_torch.config.model import ModelSettings
from subcat_torch.data.scan import DatasetScan
from subcat_torch.evaluation.metrics import compute_confusion_matrix
from subcat_torch.pipeline.results import FitSummary, SplitResult
from subcat_torch.pipeline.training_set import Example
from subcat_torch.report import sections
from subcat_torch.report.pages import MAX_MATRIX_SIZE, encode_data_uri, is_page, write_page
from subcat_torch.report.results import ABSENT, ReportData, ReportHeader, build_report_data

DISPLAY_LIMITS = {
    "matrix_classes": MAX_MATRIX_SIZE,  # above this, a heat map replaces the table
    "confused_pairs": 18,
    "classes": 1000,
    "fusion_changes": 12,  # for corrections and for regressions
    "errors": 18,
    "label_issues": 36,
    "duplicate_groups": 24,
    "images_per_group": 5,
    "text_lines": 5000,
}
EMPTY_CELL_COLOR = np.array([244, 243, 239])
CORRECT_COLOR = np.array([17, 100, 102])
INCORRECT_COLOR = np.array([176, 58, 22])


def write_report(
    path: Path,
    header: ReportHeader,
    examples: Sequence[Example],
    scan: DatasetScan,
    results: Sequence[SplitResult],
    fit: FitSummary,
    settings: ModelSettings,
    average_precisions: Mapping[str, float] | None = None,
) -> None:
    """Write a report as one HTML file that runs no script and loads no other resource.

    Args:
        path: The output file.
        header: The text at the top. The image count and the features are added to its properties.
        examples: The prepared images, which include those of all `results`. Repeats are dropped.
        scan: The scan that `examples` come from.
        results: The test results of each split or fold. May be empty.
        fit: The model whose subcategories are displayed, and whose inner folds check the labels
            of untested images.
        settings: The settings of the models.
        average_precisions: Percentages by class name, to display instead of those computed from
            each image's single label.

    Raises:
        InputError: If `path` exists and is not a report.
    """
    data = build_report_data(header, examples, scan, results, fit, settings, average_precisions)
    write_report_data(path, data)


def write_report_data(path: Path, data: ReportData) -> None:
    """Write the report of `data` to `path`, as `write_report` does."""
    labels, tests = data.labels, data.test_predictions
    evidence = sections.collect_label_evidence(data)
    variables = {
        "ABSENT": ABSENT,
        "limits": DISPLAY_LIMITS,
        "title": data.header.title,
        "headline": data.header.headline,
        "properties": data.header.properties,
        "notes": data.header.notes,
        "classes": data.classes,
        "paths": data.paths,
        "labels": labels,
        "has_subcategories": data.subcategories is not None,
        "prediction_count": len(tests.image_indices),
        "split_count": len(np.unique(tests.split_numbers)),
        "has_repeated_splits": sections.has_repeated_splits(labels, tests),
        "confusion": _build_confusion_variables(data),
        "class_scores": sections.compute_class_scores(data),
        "gallery": sections.build_gallery(labels, data.subcategories),
        "corrections": sections.find_fusion_corrections(labels, tests),
        "regressions": sections.find_fusion_regressions(labels, tests),
        "reliability": sections.compute_reliability(labels, tests),
        "errors": sections.find_errors(labels, tests),
        "label_issues": sections.list_label_issues(data, evidence),
        "checked_count": len(np.unique(evidence.image_indices)),
        "duplicate_groups": sections.list_duplicate_groups(labels, data.duplicate_ids),
    }
    write_page(path, "report.html", variables, data.load_thumbnails)


def is_report(path: Path) -> bool:
    """Return whether the existing file `path` is a report or is empty, and so may be replaced."""
    return is_page(path)


def _build_confusion_variables(data: ReportData) -> dict[str, Any]:
    image_indices, _, prediction = data.test_predictions
    class_count = len(data.classes)
    counts = compute_confusion_matrix(data.labels[image_indices], prediction.labels, class_count)
    fractions = sections.normalize_rows(counts)
    colors = _compute_cell_colors(fractions)
    return {
        "counts": counts,
        "fractions": fractions,
        "colors": colors,
        "heat_map_uri": encode_data_uri(colors, "png") if class_count > MAX_MATRIX_SIZE else None,
        "pairs": sections.list_confused_pairs(counts),
    }


def _compute_cell_colors(fractions: NDArray) -> NDArray[np.uint8]:
    is_diagonal = np.eye(len(fractions), dtype=bool)[..., None]
    differences = np.where(is_diagonal, CORRECT_COLOR, INCORRECT_COLOR) - EMPTY_CELL_COLOR
    # The square root keeps small fractions visible.
    return (EMPTY_CELL_COLOR + np.sqrt(fractions)[..., None] * differences).astype(np.uint8)
