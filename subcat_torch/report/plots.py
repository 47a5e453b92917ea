"""Plot a sweep's accuracies as an SVG, with one row per run."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from subcat_torch.report.text import escape_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Lengths are in points.
FONT_SIZE = 9
CHARACTER_WIDTH = 0.61 * FONT_SIZE  # in a monospaced font
ROW_HEIGHT, AXES_WIDTH, MARGIN = 18, 360, 12
POINTS_PER_INCH = 72
MAX_LABEL_LENGTH = 90
MAX_TICK_INTERVALS = 8
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2628", "#657073", "#e3e1da"
ACCURACY_COLOR, ACCENT_COLOR, BACKGROUND_COLOR = "#116466", "#b03a16", "#fdfdfb"
# By the ID of each series' group in the SVG.
MARKER_STYLES: dict[str, dict[str, Any]] = {
    "split": {"label": "each split", "ms": 3.75, "mew": 0, "color": ACCURACY_COLOR, "alpha": 0.35},
    "mean": {"label": "mean", "ms": 7.5, "mew": 0, "color": ACCURACY_COLOR},
    "svm": {"label": "SVM alone", "ms": 9.75, "mew": 1.1, "color": ACCENT_COLOR, "mfc": "none"},
}
RC_PARAMETERS = {
    "font.family": "monospace",
    "font.size": FONT_SIZE,
    "text.color": TEXT_COLOR,
    "text.parse_math": False,  # labels contain users' text
    "svg.fonttype": "none",  # write text elements, which the viewer renders in its own fonts
    "svg.hashsalt": "subcat-torch",  # the element IDs are random otherwise
}


class SweepRow(NamedTuple):
    """One run of a sweep.

    Attributes:
        label: The run's name and its varied settings.
        accuracy: The entry of metrics.json, with "mean" and "splits", or None if the run failed.
        svm_accuracy: The same for the SVM alone.
    """

    label: str
    accuracy: Mapping[str, Any] | None
    svm_accuracy: Mapping[str, Any] | None


def render_sweep_plot(rows: Sequence[SweepRow]) -> str:
    """Return an SVG document for one or more `rows`. Equal rows give identical text."""
    import matplotlib.style  # slow to import

    output = io.StringIO()
    # "default" overrides the user's matplotlibrc.
    with matplotlib.style.context(["default", RC_PARAMETERS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        metadata = {"Creator": "subcat-torch", "Date": None}
        _create_figure(rows).savefig(output, format="svg", metadata=metadata)
    return output.getvalue()


def _create_figure(rows: Sequence[SweepRow]) -> "Figure":
    from matplotlib.figure import Figure

    labels = [_truncate_label(escape_unprintable(row.label)) for row in rows]
    left = 2 * MARGIN + CHARACTER_WIDTH * max(map(len, labels))
    axes_height = ROW_HEIGHT * len(rows)
    width, height = left + AXES_WIDTH + 5 * MARGIN, axes_height + 5 * MARGIN
    figure = Figure((width / POINTS_PER_INCH, height / POINTS_PER_INCH), facecolor=BACKGROUND_COLOR)
    axes = figure.add_axes(
        (left / width, 2 * MARGIN / height, AXES_WIDTH / width, axes_height / height), frameon=False
    )

    series = _collect_points(rows)
    for name, points in series.items():
        x, y = [x for x, _ in points], [y for _, y in points]
        axes.plot(x, y, "o", gid=name, clip_on=False, **MARKER_STYLES[name])
    ticks = _compute_ticks([x for points in series.values() for x, _ in points] or [0, 100])
    axes.set(xticks=ticks, xlim=(ticks[0], ticks[-1]), ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), labels, horizontalalignment="left")
    axes.tick_params("x", length=0, labelcolor=MUTED_COLOR)
    axes.tick_params("y", length=0, labelcolor=TEXT_COLOR, pad=left - MARGIN)
    axes.grid(color=GRID_COLOR, clip_on=False)

    score_x, transform = 1 + MARGIN / AXES_WIDTH, axes.get_yaxis_transform()
    for index, row in enumerate(rows):
        text = f"{row.accuracy['mean']:.1f}" if row.accuracy else "failed"
        color = TEXT_COLOR if row.accuracy else ACCENT_COLOR
        axes.text(score_x, index, text, color=color, transform=transform, va="center_baseline")
    title_y = 1 + 1.5 * MARGIN / axes_height
    axes.text(0, title_y, "Accuracy, %", transform=axes.transAxes, va="center")
    axes.legend(
        loc="center right", bbox_to_anchor=(1, title_y), ncols=3, frameon=False, handletextpad=0.2
    )
    return figure


def _collect_points(rows: Sequence[SweepRow]) -> dict[str, list[tuple[float, int]]]:
    series: dict[str, list[tuple[float, int]]] = {name: [] for name in MARKER_STYLES}
    for index, (_, accuracy, svm_accuracy) in enumerate(rows):
        if accuracy and svm_accuracy:
            series["split"] += [(value, index) for value in accuracy["splits"]]
            series["mean"].append((accuracy["mean"], index))
            series["svm"].append((svm_accuracy["mean"], index))
    return series


def _compute_ticks(values: Sequence[float]) -> range:
    """Return round percentages that enclose all `values`, within 0 to 100."""
    span = max(values) - min(values)
    step = next(step for step in (1, 2, 5, 10, 20) if span <= step * MAX_TICK_INTERVALS)
    high = max(step, step * math.ceil(max(values) / step))
    return range(min(high - step, step * math.floor(min(values) / step)), high + 1, step)


def _truncate_label(label: str) -> str:
    half = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: half - 1]}…{label[-half:]}"
