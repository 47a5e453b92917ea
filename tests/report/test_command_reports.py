"""The reports of `subcat fit`, `train` and `eval`, as a browser displays them."""

import json
from pathlib import Path

import pytest
from browser import browser, get_texts, has_horizontal_overflow, open_page  # noqa: F401
from helpers import CLASSIC, generate_grain, save_image, write_grains

CLASS_NAMES = ["<img src=x onerror=alert(1)>", "ash, {{ 7 }}", "桜"]
DATASET_OVERRIDES = ["dataset=folder", "dataset.root=data", "dataset.split_count=2"]
CODEBOOK_OVERRIDES = [option.removeprefix("--set=") for option in CLASSIC[1:]]


@pytest.fixture(autouse=True)
def dataset(subcat):
    """Three separable classes, with one wrong label and one duplicate."""
    write_grains("data", dict.fromkeys(CLASS_NAMES, 16))
    save_image(f"data/{CLASS_NAMES[2]}/mislabeled.png", generate_grain(0, 99))
    save_image(f"data/{CLASS_NAMES[1]}/duplicate.jpg", generate_grain(1, 3))


def sum_confusion_matrix(page):
    return sum(int(cell or 0) for cell in get_texts(page, ".matrix td"))


def test_fit_report_lists_the_wrong_label_and_the_duplicate(subcat, browser):  # noqa: F811
    output = subcat("fit", "data", "-o", "wood.safetensors", *CLASSIC).out
    with open_page(browser, Path("wood.html")) as page:
        assert get_texts(page, ".headline")[0] in output
        assert get_texts(page, "#classes tbody th") == CLASS_NAMES
        assert sum_confusion_matrix(page) == 50
        assert get_texts(page, "#labels .card > .path") == [f"data/{CLASS_NAMES[2]}/mislabeled.png"]
        assert get_texts(page, "#errors .card:first-child figcaption") == [CLASS_NAMES[0]] * 3
        duplicates = {Path(path).name for path in get_texts(page, "#duplicates .card .path")}
        assert duplicates == {"3.png", "duplicate.jpg"}
        assert not has_horizontal_overflow(page)


def test_train_and_eval_reports_match_their_metrics(subcat, browser):  # noqa: F811
    model = "model=a/split_2/model.safetensors"
    subcat("train", *DATASET_OVERRIDES, "experiment=classic", *CODEBOOK_OVERRIDES, "out=a")
    subcat("eval", *DATASET_OVERRIDES, model, "out=b")
    write_grains("other", dict.fromkeys(CLASS_NAMES, 4), first_seed=200)
    subcat("eval", *DATASET_OVERRIDES, "dataset.root=other", model, "out=c")
    for directory in map(Path, "abc"):
        accuracy = json.loads((directory / "metrics.json").read_text())["accuracy"]["mean"]
        row_count = len((directory / "predictions.csv").read_text().splitlines()) - 1
        with open_page(browser, directory / "report.html") as page:
            assert f"{accuracy:.1f}%" in get_texts(page, ".headline")[0]
            assert sum_confusion_matrix(page) == row_count
            assert page.locator("#gallery .thumbnail").count() >= 3
