import json
from pathlib import Path

from helpers import parse_csv_rows, write_grains


def test_describe_prints_words_and_errors(subcat, word_model):
    paths = write_grains("new", {"a": 1, "b": 1, "c": 1}, first_seed=50)
    Path("new/bad.png").write_text("no image")
    result = subcat("describe", "new", "--model", word_model, status=1)
    assert result.out.startswith("path,word,probability,error,word_2,probability_2,word_3,")
    assert "1 of 4 images failed" in result.err
    rows = parse_csv_rows(result)
    assert [row["word"] for row in rows] == ["'=lined", "<b>woven", "", "Zig zag"]
    assert [bool(row["error"]) for row in rows] == [False, False, True, False]
    scores = [float(value) for name, value in rows[0].items() if name.startswith("probability")]
    assert scores == sorted(scores, reverse=True)
    line = subcat("describe", paths[0], "--model", word_model, "--top=1", "--format=jsonl").out
    expected = {"path": str(paths[0]), "word": "=lined", "probability": scores[0], "error": None}
    assert json.loads(line) == expected


def test_describe_by_class_counts_words_from_directory_or_csv(subcat, word_model):
    paths = write_grains("new", {"mixed": 3, "other": 2}, first_seed=50)
    paths[3] = paths[3].rename("new/mixed/moved.png")
    Path("labels.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in paths))
    expected = [
        "class,word,images,share",
        "mixed,'=lined,3,0.75000000",
        "mixed,<b>woven,1,0.25000000",
        "other,<b>woven,1,1.00000000",
    ]
    options = "--by-class", "--model", word_model
    assert subcat("describe", "labels.csv", *options).out.splitlines() == expected
    Path("new/other/bad.png").write_text("no image")
    result = subcat("describe", "new", *options, status=1)
    assert result.out.splitlines() == expected
    assert "bad.png" in result.err
