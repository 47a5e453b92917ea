from xml.etree import ElementTree

import matplotlib
import pytest

from subcat_torch.report.plots import SweepRow, render_sweep_plot

FAILED_ROW = SweepRow("2 seed=2", None, None)


def build_row(label, accuracy):
    return SweepRow(label, {"mean": accuracy, "splits": [accuracy] * 3}, {"mean": accuracy - 5})


def parse_plot(rows):
    """Return the x coordinate of each text, and those of the markers of each series."""
    root = ElementTree.fromstring(render_sweep_plot(rows))
    texts = {element.text: element.get("x") for element in root.iterfind(".//{*}text")}
    markers = {
        name: [use.get("x") for use in root.iterfind(f".//*[@id='{name}']//{{*}}use")]
        for name in ("split", "mean", "svm")
    }
    return texts, markers


def test_sweep_plot_positions_markers_at_their_accuracies():
    texts, markers = parse_plot([build_row("0", 25), FAILED_ROW, build_row("1", 55)])
    assert markers["mean"] == [texts["25"], texts["55"]]
    assert markers["svm"] == [texts["20"], texts["50"]]
    assert len(markers["split"]) == 6
    assert {"25.0", "55.0", "failed"} <= set(texts)


def test_sweep_plot_of_failed_runs_has_no_markers():
    texts, markers = parse_plot([FAILED_ROW])
    assert not any(markers.values()) and {"0", "100", "failed"} <= set(texts)


@pytest.mark.filterwarnings("error")
def test_sweep_plot_writes_labels_as_literal_text(caplog):
    labels = ["<b>&é", r"$\frac{$ \$x_1$", "木目 قماش ऊन"]
    texts, _ = parse_plot([build_row(label, 50) for label in [*labels, "a\n\udce9", "ab" * 100]])
    assert {*labels, r"a\n\xe9", f"{'ab' * 22}…b{'ab' * 22}"} <= set(texts)
    assert not caplog.records


def test_sweep_plot_is_deterministic_and_ignores_global_settings():
    rows = [build_row("0", 80), FAILED_ROW]
    expected = render_sweep_plot(rows)
    with matplotlib.rc_context({"text.usetex": True, "grid.linewidth": 9}):
        settings = dict.copy(matplotlib.rcParams)
        assert render_sweep_plot(rows) == expected
        assert dict.copy(matplotlib.rcParams) == settings
