import shutil
from pathlib import Path

import pytest
from runs import SMALL_CODEBOOK_OVERRIDES, build_backbone_overrides, read_metrics

from subcat_torch.cli import reproduce
from subcat_torch.config.compose import list_preset_names, parse_model_settings
from subcat_torch.experiment.tables import load_paper_table

SMALL_RUN_OPTIONS = [f"--set={override}" for override in (*SMALL_CODEBOOK_OVERRIDES, "splits=1")]
SUBCATEGORY_OPTIONS = ["--set=svdd=batched", "--set=classifier.subcategory_size=3"]


def parse_table(result):
    rows = [line.strip("|").split("|") for line in result.out.splitlines()[4:]]
    return {row[0].strip(): [cell.strip() for cell in row[1:]] for row in rows}


@pytest.mark.parametrize("name", list_preset_names("table"))
def test_table_rows_and_columns_have_valid_settings(name):
    table = load_paper_table(name)
    assert len({row.name for row in table.rows}) == len(table.rows)
    for row in table.rows:
        assert set(row.published) <= {column.name for column in table.columns}
    first = table.cells[0]
    for cell in (c for c in table.cells if c.row == first.row or c.column == first.column):
        config = reproduce.compose_train_config([f"dataset={cell.dataset}", *cell.overrides])
        assert not parse_model_settings(config).classifier.balanced


def test_reproduce_fits_ablations_once_and_skips_finished_run(subcat, textures, monkeypatch):
    command = ["reproduce", "song-figure5", f"fmd={textures}", "--set=features=ifv"]
    command += [*SMALL_RUN_OPTIONS, *SUBCATEGORY_OPTIONS]
    result = subcat(*command)
    (directory,) = Path("runs/tables").iterdir()
    metrics, table = read_metrics(directory), parse_table(result)
    fused = f"{metrics['accuracy']['mean']:.1f} (1)"
    assert table["fused"] == ["not run", "79.3 ± 2.7", fused, "68.4 ± 1.5", "not run", "67.8 ± 1.6"]
    assert table["quality only"][2:4] == [f"{metrics['quality_only_accuracy']['mean']:.1f} (1)", ""]
    assert "features=ifv" in result.out.splitlines()[0]

    (directory / "metrics.json").write_text("{")
    assert subcat(*command).out == result.out
    monkeypatch.setattr(reproduce, "create_train_job", None)
    assert subcat(*command).out == result.out


def test_reproduce_continues_after_failure_and_retries_it(subcat, textures, resnet_weights):
    command = ["reproduce", "song-table2", f"fmd={textures}"]
    command += [*SMALL_RUN_OPTIONS, *SUBCATEGORY_OPTIONS]
    command += [f"--set={override}" for override in build_backbone_overrides("w.safetensors")]
    table = parse_table(subcat(*command, status=1))
    assert [row[2] == "failed" for row in table.values()] == [False] * 2 + [True] * 5
    shutil.copy(resnet_weights, "w.safetensors")
    result = subcat(*command)
    assert "IFV, SVM" not in result.err
    assert all(row[2].endswith("(1)") for row in parse_table(result).values())


def test_reproduce_runs_only_selected_cells(subcat, textures):
    command = ["reproduce", "cimpoi-table2", f"fmd={textures}", "dtd=none", *SMALL_RUN_OPTIONS]
    command += ["--set=descriptor.scales=[1]", "--set=vocabulary.samples_per_word=2"]
    table = parse_table(subcat(*command, "--only=IFV", "--only=VLAD", "--only=FMD"))
    measured = {(row, i) for row in table for i, cell in enumerate(table[row]) if "(1)" in cell}
    assert measured == {("FMD", 0), ("FMD", 4)}
    assert table["FMD"][1:4] == ["58.2 ± 1.7", "not run", "49.5 ± 1.9"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["table9"], "song-figure5"),
        (["cimpoi-table2", "--only=SIFT"], "--only SIFT: expected one of CUReT;"),
        (["song-table2", "/data/fmd"], "NAME[=FOLDER]"),
        (["song-table2", "fmd=x", "--set=color=red"], "color"),
    ],
)
def test_reproduce_names_invalid_argument(subcat, arguments, expected_message):
    assert expected_message in subcat("reproduce", *arguments, status=1).err
