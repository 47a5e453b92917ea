import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest
from browser import browser, has_horizontal_overflow, open_page  # noqa: F401
from helpers import ROOT, SMALL_CODEBOOK, generate_grain, parse_csv_rows, save_image, write_grains

from subcat_torch import TextureClassifier

LINES = ["a/1.png a b ", "a/2.png b ", "a/3.png b c ", "b/1.png c ", "b/2.png c ", "c/1.png "]


def write_labels(lines=LINES):
    Path("labels.txt").write_text("\n".join(lines), "utf-8")
    return "labels.txt"


def create_empty_images(*names):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).touch()
    return "images"


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    """A directory with the file `model` and that model's training images."""
    directory = tmp_path_factory.mktemp("training")
    paths = write_grains(directory, dict.fromkeys("abc", 12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUBCAT_CACHE", str(directory / "cache"))
        classifier = TextureClassifier(features="ifv", codebook=SMALL_CODEBOOK)
        classifier.fit(paths, [path.parent.name for path in paths]).save(directory / "model")
    return directory


def test_plan_prints_rows_for_unannotated_images(subcat):
    images = create_empty_images("a/1.png", "a/new one.png", "b/day/9.png", "d/1.png", "top.png")
    result = subcat("plan", write_labels(), images, "--budget=1")
    assert [tuple(row.values()) for row in parse_csv_rows(result)] == [
        ("images/a/new one.png", "a", "b"),
        ("images/b/day/9.png", "b", "c"),
        ("images/d/1.png", "d", "b"),
    ]
    assert "1 of 3 questions: 83.3% by the key word." in result.err
    for note in ("directory: images/top.png", "not in images: a/2.png", "annotated images: d."):
        assert note in result.err


def test_plan_without_images_prints_each_key_without_importing_torch(tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(LINES))
    script = "import sys, subcat_torch.cli.command as c; c.main(); sys.exit('torch' in sys.modules)"
    arguments = ["plan", tmp_path / "labels.txt", "--report", tmp_path / "plan.html"]
    command = [sys.executable, "-c", script, *arguments]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout == "path,key,ask\n,a,b c\n,b,c a\n,c,b a\n"


def test_plan_reports_unknown_recall_without_extra_words(subcat):
    labels = write_labels(["a/1.png a", "b/1.png"])
    result = subcat("plan", labels, create_empty_images("a/1.png", "b/1.png"))
    assert result.out == "path,key,ask\n"
    assert "Recall is unknown" in result.err
    assert "Recall is unknown" in Path("subcat-plan.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ([], [], "lists no images"),
        (["path,label"], [], "line 1"),
        (["/data/a/1.png b"], [], "must start with the key"),
        (["polka dots/1.png b"], [], "rename the directories polka dots"),
        (["a/1.png b", "b/1.png A"], [], "'A' and 'a'"),
        (["a/1.png a"], [], "two or more"),
        (LINES, ["missing"], "no directory missing"),
        (LINES, ["."], "one per key word"),
        (LINES, ["--model=m"], "needs the directory"),
        (LINES, ["--range=255"], "need --model"),
        (LINES, ["--report=labels.txt"], "would be lost"),
    ],
)
def test_plan_rejects_invalid_input(subcat, lines, options, message):
    assert message in subcat("plan", write_labels(lines), *options, status=1).err
    assert Path("labels.txt").read_text() == "\n".join(lines)


def test_plan_escapes_words_in_csv_and_html(subcat, browser):  # noqa: F811
    markup = "<img/src=x/onerror=alert(1)>"
    labels = write_labels([f"a/{n}.png =1+1 {markup}" for n in range(3)] + ["=1+1/1.png a"])
    subcat("plan", labels)  # the second run replaces this report
    rows = parse_csv_rows(subcat("plan", labels, "--budget=2"))
    assert (rows[0]["key"], rows[1]["ask"]) == ("'=1+1", f"'=1+1 {markup}")
    with open_page(browser, Path("subcat-plan.html"), width=380) as page:
        assert page.locator("#words tbody th").all_inner_texts() == [markup, "=1+1", "a"]
        assert f"{markup} and a: 75.0%" in page.locator("#pairs title").all_text_contents()
        assert not has_horizontal_overflow(page)


def test_plan_uses_model_and_tests_it_only_on_new_images(subcat, training_directory):
    lines = []
    for n in range(14):  # only the pixels predict the extra word
        save_image(f"images/key/{n}.png", generate_grain(n % 3, 100 + n))
        lines += [f"key/{n}.png {'abc'[n % 3]}"] * (n < 12)
    shutil.copy(training_directory / "a/0.png", "images/key/same.png")
    save_image("images/key/same.bmp", cv2.imread(str(training_directory / "b/0.png")))
    labels = write_labels([*lines, "key/same.png a", "key/same.bmp b"])
    images = create_empty_images("key/bad.png")
    result = subcat("plan", labels, images, "--model", training_directory / "model", "--budget=1")
    questions = {Path(row["path"]).name: row["ask"] for row in parse_csv_rows(result)}
    assert questions == {"12.png": "a", "13.png": "b", "bad.png": "a"}
    for note in ("100.0% with the model", "on 2 annotated", "12 of 14", "model: key", "bad.png"):
        assert note in result.err


def test_plan_does_not_score_model_fitted_on_all_annotated_images(subcat, training_directory):
    model = training_directory / "model"
    result = subcat("plan", write_labels(), training_directory, "--model", model)
    assert "effect on recall is unknown" in result.err
    assert "with the model" not in result.err
    assert len(parse_csv_rows(result)) == 36 - len(LINES)


def test_plan_rejects_model_without_any_word(subcat, training_directory):
    labels, images = write_labels(["x/1.png y"]), create_empty_images("x/1.png")
    result = subcat("plan", labels, images, "--model", training_directory / "model", status=1)
    assert "none of the words x, y" in result.err
