"""Text tables: a run's results by split, and a paper's table beside the published values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from omegaconf import OmegaConf
from tabulate import tabulate

from subcat_torch.config.compose import CONFIG_DIRECTORY, list_preset_names
from subcat_torch.config.schema import Schema
from subcat_torch.errors import InputError


def summarize_splits(splits: Sequence[Mapping[str, float]]) -> dict[str, dict[str, Any]]:
    """Return each metric's `mean`, sample `std` (0 for one split) and values (`splits`)."""
    summary = {}
    for name in dict.fromkeys(name for metrics in splits for name in metrics):
        values = [metrics[name] for metrics in splits if name in metrics]
        std = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
        summary[name] = {"mean": float(np.mean(values)), "std": std, "splits": values}
    return summary


def format_metric(metric: Mapping[str, Any]) -> str:
    """Format an entry of `summarize_splits` as "MEAN ± STD (SPLIT_COUNT)"."""
    split_count = len(metric["splits"])
    deviation = f" ± {metric['std']:.1f}" if split_count > 1 else ""
    return f"{metric['mean']:.1f}{deviation} ({split_count})"


def format_markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return an aligned Markdown table whose cells are verbatim."""
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def format_results_table(metrics_by_split: Mapping[int, Mapping[str, float]], head: str) -> str:
    """Return a table with a row per split, followed by the mean and standard deviation.

    Args:
        metrics_by_split: `SplitResult.metrics`, by split number.
        head: The setting `classifier.kind`, which names the column of the final accuracy.
    """
    summary = summarize_splits(list(metrics_by_split.values()))
    suffix = "_only_accuracy"
    columns = {"SVM": "svm_accuracy"}
    columns |= {name.removesuffix(suffix): name for name in summary if name.endswith(suffix)}
    if head != "svm":
        columns["fused" if head == "subcategory" else head] = "accuracy"
    columns["mAP"] = "map"
    rows: list[list[Any]] = [
        [number, *(metrics[name] for name in columns.values())]
        for number, metrics in metrics_by_split.items()
    ]
    if len(rows) > 1:
        rows += [[row, *(summary[n][row] for n in columns.values())] for row in ("mean", "std")]
    alignments = ["left", *["right"] * len(columns)]
    return tabulate(rows, ["split", *columns], "plain", floatfmt=".1f", colalign=alignments)


class TableAxisEntry(Schema):
    """A row or a column of a paper's table. A cell combines the settings of both."""

    name: str
    dataset: str | None = None
    overrides: tuple[str, ...] = ()
    metric: str | None = None  # a key of metrics.json
    published: dict[str, tuple[float, float]] = {}  # (mean, std) by column  # noqa: RUF012


class TableCell(NamedTuple):
    """The run and the metric behind one cell of a paper's table."""

    row: str
    column: str
    dataset: str
    overrides: tuple[str, ...]
    metric: str


class PaperTable(Schema):
    """A file of conf/table."""

    title: str
    measure: str = "Accuracy"
    overrides: tuple[str, ...]
    columns: tuple[TableAxisEntry, ...]
    rows: tuple[TableAxisEntry, ...]

    @property
    def cells(self) -> list[TableCell]:
        """All cells, column by column. The dataset defaults to the column's name."""
        return [
            TableCell(
                row.name,
                column.name,
                row.dataset or column.dataset or column.name,
                (*self.overrides, *row.overrides, *column.overrides),
                row.metric or column.metric or "accuracy",
            )
            for column in self.columns
            for row in self.rows
        ]


def load_paper_table(name: str) -> PaperTable:
    """Read conf/table/NAME.yaml."""
    if name not in (names := list_preset_names("table")):
        raise InputError(f"There is no table {name}; expected one of {', '.join(names)}.")
    values: Any = OmegaConf.to_container(OmegaConf.load(CONFIG_DIRECTORY / f"table/{name}.yaml"))
    return PaperTable.parse(values)


def format_paper_table(
    table: PaperTable, measured: Mapping[tuple[str, str], str], overrides: Sequence[str]
) -> str:
    """Return `table` in Markdown, with each measured value beside the published one.

    Args:
        table: The paper's table.
        measured: The text of each cell that was run, by (row name, column name).
        overrides: The settings that differ from the paper's, for the caption.
    """
    column_names = [column.name for column in table.columns]
    headers = ["", *(title for name in column_names for title in (name, "published"))]
    rows = []
    for row in table.rows:
        cells = [row.name]
        for name in column_names:
            cells.append(measured.get((row.name, name), "not run"))
            published = row.published.get(name)
            cells.append("{:.1f} ± {:.1f}".format(*published) if published else "")
        rows.append(cells)
    title = table.title + (f", run with {' '.join(overrides)}" if overrides else "")
    caption = f"{title}. {table.measure} in percent ± its deviation (splits)."
    return f"{caption}\n\n{format_markdown_table(headers, rows)}"
