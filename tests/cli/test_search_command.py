from pathlib import Path

import numpy as np
import pytest
from helpers import generate_grain, parse_csv_rows, save_image
from sklearn.metrics import average_precision_score

from subcat_torch import TextureClassifier
from subcat_torch.model.texture_model import TextureModel


def test_search_by_words_finds_matching_images(search, subcat, word_model):
    rows = parse_csv_rows(search("--words", " zig  ZAG,", "--top=3"))
    assert {Path(row["path"]).parent.name for row in rows} == {"c"}
    (described,) = parse_csv_rows(subcat("describe", rows[0]["path"], "--model", word_model))
    assert rows[0]["probability"] == described["probability"]
    assert search("--words==lined,zig zag").out.startswith("path,score,probability,probability_2\n")


@pytest.mark.parametrize("by", ["features", "words"])
def test_search_by_example_ranks_its_class_first(search, by):
    query = save_image("query.png", generate_grain(1, 99))
    rows = parse_csv_rows(search("--like", query, "--by", by))
    assert len(rows) == 9
    assert {Path(row["path"]).parent.name for row in rows[:3]} == {"b"}


def test_search_scores_and_map_match_embedding(search, word_model):
    Path("new/a/50.png").rename("new/b/mislabeled.png")
    paths = sorted(Path("new").glob("*/*"))
    vectors = TextureClassifier.load(word_model).embed(paths)
    rows = parse_csv_rows(search("--like", paths[0]))
    scores = {row["path"]: float(row["score"]) for row in rows}
    assert [scores[str(path)] for path in paths] == pytest.approx(vectors @ vectors[0], abs=1e-3)
    labels = np.array([path.parent.name for path in paths])
    precisions = [
        average_precision_score(np.delete(labels == label, i), np.delete(vectors @ vectors[i], i))
        for i, label in enumerate(labels)
    ]
    assert f"mAP {np.mean(precisions):.2%} by features: 9 queries" in search("--map").out
    Path("new/b/mislabeled.png").unlink()
    assert "mAP 100.00% by words: 8 queries" in search("--map", "--by=words").out


def test_contact_sheet_escapes_text_and_replaces_only_a_sheet(search):
    Path("new/b/50.png").rename("new/<script>.png")
    search("--like=new/<script>.png", "--html=sheet.html", "--top=2")
    page = Path("sheet.html").read_text("utf-8")
    assert "<script>" not in page and "<b>woven" not in page
    assert page.count("data:image/jpeg") == page.count("&lt;b&gt;woven") == 3
    assert len(parse_csv_rows(search("--words=zig zag", "--html=sheet.html"))) == 9
    assert Path("sheet.html").read_text("utf-8").count("data:image/jpeg") == 9
    report = '<meta name="generator" content="subcat-torch">'
    Path("report.html").write_text(report)
    assert "would be lost" in search("--words=zig zag", "--html=report.html", status=1).err
    assert Path("report.html").read_text() == report


def test_search_rejects_invalid_query_before_indexing(search, monkeypatch):
    monkeypatch.setattr(TextureModel, "encode", None)
    Path("bad").mkdir()
    Path("bad/bad.png").write_text("no image")
    for options, message in (
        (["--words=zigzag"], "Did you mean Zig zag?"),
        (["--like=absent.png"], "no file absent.png"),
        (["--like=bad/bad.png"], "bad/bad.png is"),
        (["--words=zig zag", "--by=words"], "--by requires"),
        (["--map", "--html=x.html"], "--html requires"),
        (["--map", "--model=absent"], "no model file absent"),
        (["--map", "--model=bad/bad.png"], "not a subcat-torch"),
    ):
        assert message in search(*options, status=1).err
    assert "no directory absent" in search("--words=zig zag", directory="absent", status=1).err
    assert "No image in bad" in search("--words=zig zag", directory="bad", status=1).err
    assert "--like --words --map" in search(status=2).err
