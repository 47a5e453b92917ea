import base64
import io
import re

import numpy as np
import pytest
from browser import browser, get_texts, has_horizontal_overflow, open_page  # noqa: F401
from PIL import Image
from report_data import (
    build_predictions,
    create_report_data,
    generate_thumbnails,
    simulate_predictions,
)

from subcat_torch.errors import InputError
from subcat_torch.report.html import DISPLAY_LIMITS, is_report, write_report_data
from subcat_torch.report.pages import is_contact_sheet, write_contact_sheet
from subcat_torch.report.results import ABSENT, ReportHeader


@pytest.fixture
def open_report(browser, tmp_path):  # noqa: F811
    def write_and_open(data):
        write_report_data(tmp_path / "report.html", data)
        return open_page(browser, tmp_path / "report.html")

    return write_and_open


def assert_fits_desktop_and_phone(page):
    assert not has_horizontal_overflow(page)
    page.set_viewport_size({"width": 360, "height": 700})
    assert not has_horizontal_overflow(page)


def test_report_loads_only_displayed_thumbnails_and_embeds_each_once(tmp_path):
    labels, loaded = np.repeat(np.arange(3), 200), []

    def load_thumbnails(indices):
        loaded.extend(indices)
        return generate_thumbnails(indices)

    data = create_report_data(
        labels, simulate_predictions(labels, 1), load_thumbnails=load_thumbnails
    )
    write_report_data(tmp_path / "report.html", data)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert b'<meta name="generator" content="subcat-torch">' in page.encode()[:300]

    displayed = [int(index) for index in re.findall(r'class="thumbnail t(\d+)"', page)]
    embedded = re.findall(r"\.t(\d+)\{background-image:url\(data:image/jpeg;base64,(.*?)\)", page)
    assert len(displayed) > len(loaded) < len(labels) / 2
    assert loaded == sorted(set(displayed)) == [int(index) for index, _ in embedded]
    color = Image.open(io.BytesIO(base64.b64decode(embedded[0][1]))).getpixel((4, 4))
    assert color == pytest.approx((200, loaded[0], 0), abs=4)


def test_report_replaces_only_a_report(tmp_path):
    user_file, sheet, report = (tmp_path / f"{name}.html" for name in ("user", "sheet", "report"))
    user_file.write_text("written by the user")
    write_contact_sheet(sheet, "query", [], tmp_path, 0, "a cosine")
    for path in (user_file, sheet):
        content = path.read_bytes()
        with pytest.raises(InputError, match="not a report"):
            write_report_data(path, create_report_data([0, 1]))
        assert path.read_bytes() == content
    for _ in range(2):
        write_report_data(report, create_report_data([0, 1]))
    assert is_report(report) and not is_contact_sheet(report)


def test_report_displays_the_expected_values(open_report):
    labels, predicted = [0, 0, 0, 0, 1, 1, 1, 1, 2], [0, 0, 0, 1, 1, 1, 1, 1]
    probabilities, svm_scores = (0.02 + 0.94 * np.eye(3)[p] for p in (predicted, predicted))
    svm_scores[1:4] = [[0.45, 0.53, 0.02], [0.45, 0.02, 0.53], [0.96, 0.02, 0.02]]
    held_out = build_predictions(range(8), probabilities, 1, svm_scores, [4, 8, ABSENT])
    duplicate_ids = np.array([0, 0, 2, 3, 3, 5, 6, 7, 8])
    with open_report(create_report_data(labels, held_out, duplicate_ids=duplicate_ids)) as page:
        assert get_texts(page, ".matrix tbody td") == ["3", "1", "", "", "4", "", "", "", ""]
        assert get_texts(page, ".scores tbody td:not(.bar)") == [
            *("4", "75.0%", "87.5%"),
            *("4", "100.0%", "80.0%"),
            *("1", "not tested"),
        ]
        totals = "Of 8 predictions, fusion corrected 2 and spoiled 1."
        assert get_texts(page, "#fusion .totals") == [totals]
        assert get_texts(page, "#corrected .path") == ["photos/1.png", "photos/2.png"]
        assert get_texts(page, "#spoiled .path") == ["photos/3.png"]
        assert get_texts(page, "#errors .card > .path") == ["photos/3.png"]
        assert get_texts(page, "#errors figcaption") == ["class 1", "class 2"]
        assert get_texts(page, "#duplicates .conflicting .path") == ["photos/3.png", "photos/4.png"]
        assert page.text_content("#duplicates pre").splitlines() == [
            "1\tphotos/3.png\tclass 0\tconflict",
            "1\tphotos/4.png\tclass 1\tconflict",
            "2\tphotos/0.png\tclass 0\tsame",
            "2\tphotos/1.png\tclass 0\tsame",
        ]
        assert get_texts(page, "#gallery figcaption") == ["2 of 2 images"] * 4 + ["1 of 1 image"]
        page.locator("#gallery .thumbnail").first.click()
        assert get_texts(page, "#gallery .path:visible") == ["photos/0.png"]


def test_report_lists_a_label_issue_with_its_neighbors(open_report):
    labels, predicted = [0, 0, 0, 0, 1, 1, 1, 1, 2], [1, 1, 1, 1, 1, 0, 0, 0]
    neighbors = [[0, 0, 0]] * 4 + [[4, 8, ABSENT]] + [[0, 0, 0]] * 3
    probabilities = 0.02 + 0.94 * np.eye(3)[predicted]
    held_out = build_predictions(range(7, -1, -1), probabilities, neighbors=neighbors)
    with open_report(create_report_data(labels, held_out)) as page:
        assert page.text_content("#labels pre") == "photos/3.png\tclass 0\tclass 1\n"
        assert get_texts(page, "#labels figcaption") == ["class 1", "class 2"]


def test_report_escapes_names(open_report):
    names = ["<script>alert(1)</script>", '"><img src=x>', "{{ 7*7 }}", "木目, 'a'", "قماش صوف"]
    names += ["</title></pre></style>&amp;", "W" * 500, "caf\udce9\n\u202e"]
    expected = [*names[:-1], r"caf\xe9\n\u202e"]
    true_labels = np.repeat(np.arange(len(names)), 6)
    labels, all_names = np.roll(true_labels, 1), " ".join(names)
    held_out = simulate_predictions(true_labels, 6)
    held_out.prediction.svm_scores[1::6] = np.roll(held_out.prediction.svm_scores[1::6], 1, 1)
    data = create_report_data(
        labels,
        held_out,
        header=ReportHeader(all_names, all_names, {all_names: all_names}, names),
        classes=names,
        paths=[f"{names[label]}/{index}.png" for index, label in enumerate(labels)],
        duplicate_ids=np.arange(len(labels)) // 3,
    )
    with open_report(data) as page:
        assert page.locator("script, img").count() == 0
        assert page.title() == " ".join(expected)
        for selector in (".notes li", ".matrix tbody th", ".scores tbody th"):
            assert get_texts(page, selector) == expected
        assert page.locator("#corrected .change").count() == len(names)
        lines = page.text_content("#duplicates pre").splitlines()
        assert {line.split("\t")[2] for line in lines} == set(expected)
        page.locator("#labels summary").click()
        assert_fits_desktop_and_phone(page)


@pytest.mark.parametrize("subcategories", [np.full(2, ABSENT), None])
def test_report_without_predictions_displays_placeholders(open_report, subcategories):
    with open_report(create_report_data([0, 1], subcategories=subcategories)) as page:
        assert page.locator(".empty").count() == 6
        assert get_texts(page, ".scores .muted") == ["not tested"] * 2
        assert page.locator("#gallery .thumbnail").count() == 2
        assert_fits_desktop_and_phone(page)


@pytest.mark.parametrize("class_count", [47, 200])
def test_report_of_many_classes_respects_the_limits(open_report, tmp_path, class_count):
    labels = np.repeat(np.arange(class_count), 12)
    indices, _, prediction = held_out = simulate_predictions(labels, 2.5, split_count=2)
    error_count = len(set(indices[prediction.labels != labels[indices]]))
    data = create_report_data(labels, held_out, duplicate_ids=np.arange(len(labels)) // 2)
    with open_report(data) as page:
        limit = DISPLAY_LIMITS["errors"]
        assert get_texts(page, "#errors .count") == [f"{limit} of {error_count:,} images"]
        assert page.locator("#errors .card").count() == limit
        assert page.locator(".pairs li").count() == DISPLAY_LIMITS["confused_pairs"]
        assert page.locator(".class-gallery").count() == class_count
        assert len(page.text_content("#duplicates pre").splitlines()) == len(labels)
        if class_count <= DISPLAY_LIMITS["matrix_classes"]:
            assert sum(int(cell or 0) for cell in get_texts(page, ".matrix td")) == len(indices)
        else:
            assert page.evaluate("document.querySelector('.heat-map').naturalWidth") == class_count
        assert_fits_desktop_and_phone(page)
    assert (tmp_path / "report.html").stat().st_size < 2e6
