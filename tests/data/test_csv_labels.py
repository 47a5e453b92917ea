"""Label files in the dialects that spreadsheets export."""

import pytest
from helpers import CLASSIC, write_grains

from subcat_torch import InputError
from subcat_torch.data.csv_labels import read_csv_labels
from subcat_torch.data.errors import LabelEncodingError

EXPECTED_ROWS = [("a/1.png", "chêne, clair", "x"), ("b/2.png", "007", None)]
DIALECTS = {
    "plain": 'path,label,group\na/1.png,"chêne, clair",x\nb/2.png,007,\n',
    "excel": '\ufeffpath,label,group\r\na/1.png,"chêne, clair",x\r\nb/2.png,007,\r\n,,\r\n',
    "old mac": 'path,label,group\ra/1.png,"chêne, clair",x\rb/2.png,007',
    "semicolons": "sep=;\nPath;Label;Group\na\\1.png;chêne, clair;x\nb\\2.png;007;\n",
    "tabs": "PATH\tLABEL\tGROUP\na/1.png\tchêne, clair\tx\nb/2.png\t007\t\n",
    "typed": 'path, label, group\n\na/1.png, "chêne, clair", X \n b/2.png , 007\n',
    "titled": 'My wood,,\n,,\npath,label,group\na/1.png,"chêne, clair",x\nb/2.png,007,\n',
    "reordered": ',group,label,note,path\n0,x,"chêne, clair","two\nlines",a/1.png\n1,,007,,b/2.png',
    "no header": 'a/1.png,"chêne, clair",x\nb/2.png,007,\n',
    "no header, semicolons": "a/1.png;chêne, clair;x\nb/2.png;007;\n",
    "pasted": 'path,label,group\na/1.png,"chêne, clair",x\npath,label,group\nb/2.png,007,\n',
}


def parse_labels(directory, content, encoding=None):
    (directory / "labels.csv").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    dataset = read_csv_labels(directory / "labels.csv", encoding)
    paths = [path.relative_to(directory).as_posix() for path in dataset.paths]
    return list(zip(paths, dataset.labels, dataset.groups, strict=True))


@pytest.mark.parametrize("name", DIALECTS)
def test_csv_dialects_give_same_rows(tmp_path, name):
    assert parse_labels(tmp_path, DIALECTS[name]) == EXPECTED_ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_csv_requires_explicit_non_utf8_encoding(tmp_path, encoding):
    with pytest.raises(LabelEncodingError, match="CSV UTF-8"):
        parse_labels(tmp_path, DIALECTS["plain"].encode(encoding))
    assert parse_labels(tmp_path, DIALECTS["plain"].encode(encoding), encoding) == EXPECTED_ROWS


def test_csv_paths_match_in_either_unicode_form(tmp_path):
    (tmp_path / "e\u0301.png").touch()
    dataset = parse_labels(tmp_path, "path,label\né.png,é\ne\u0301.png,e\u0301\n")
    assert dataset == [("e\u0301.png", "é", None)] * 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "lists no images"),
        ("foo,bar\na.png,x\n", "starts with 'foo, bar'"),
        ("path,label\na.png,x\nb.png,\n", "line 3: the label is missing"),
        ("path,label\n,x\n", "line 2: the path is missing"),
        ("path,label\na.png,oak, light\n", "line 2: there are more cells than columns"),
        ("a.png,oak\nb.png,oak, light\n", "line 2: there are more cells than columns"),
        ('path,label\na.png,"oak\nb.png,ash\n', "stray quote"),
        ("path,label,group\na.png,x,1\nb.png,x,\nc.png,y,2\n", "merged cells"),
        ("path,label,Label\na.png,x,y\n", "two columns called label"),
    ],
)
def test_csv_error_names_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        parse_labels(tmp_path, content)


def test_fit_reads_csv_and_reports_irregularities(subcat, tmp_path):
    paths = write_grains(tmp_path / "far away", {"oak": 3, "ash": 3})
    lines = [f"{path};{path.parent.name};1" for path in paths[1:]]
    table = "\r\n".join(["Path;Label;Plank", *lines, f"{paths[0]};Oak", "absent é.png;ash"])
    (tmp_path / "labels.csv").write_bytes(table.encode("cp1252"))
    options = ["fit", "labels.csv", "-o", "model", *CLASSIC, "--encoding=cp1252"]
    assert "absent é.png cannot be read" in subcat(*options, status=1).err
    output = subcat(*options, "--skip-unreadable").out
    assert "6 images in 3 classes" in output
    assert "Columns not used: plank" in output
    assert "separate classes: 'Oak', 'oak'" in output


def write_csv(directory, labels, groups):
    """Each character is one row's cell, and `.` is an empty one."""
    cells = enumerate(zip(labels, groups, strict=True))
    rows = [f"{index}.png,{label},{group.strip('.')}" for index, (label, group) in cells]
    (path := directory / "labels.csv").write_text("\n".join(["path,label,group", *rows]))
    return path


@pytest.mark.parametrize(
    ("labels", "groups", "line_number"),
    [
        pytest.param("aaaabbbb", "1.2.1.2.", 3, id="names repeat between classes"),
        pytest.param("aaaabbbb", "1...1...", 3, id="one name"),
        pytest.param("aaaaaabbbbb", "1..1.21.1..", 3, id="names repeat within a class"),
        pytest.param("aaaabbbb", "11221.2.", 7, id="one class is merged"),
        pytest.param("abababab", "1.2.1.2.", 3, id="cells span classes"),
        pytest.param("aaaaabbbbb", ".1.2..1.2.", 4, id="first row is empty"),
    ],
)
def test_csv_rejects_merged_group_cells(tmp_path, labels, groups, line_number):
    with pytest.raises(InputError, match=f"line {line_number}: .*merged cells"):
        read_csv_labels(write_csv(tmp_path, labels, groups))


@pytest.mark.parametrize(
    ("labels", "groups"),
    [
        ("aaaabbbb", "11..11.."),
        ("aaaaaabbb", "11223..44"),
        ("abbaabab", "1.2.12.."),
        ("aaaabbbb", "........"),
    ],
)
def test_csv_accepts_ungrouped_images(tmp_path, labels, groups):
    actual = read_csv_labels(write_csv(tmp_path, labels, groups)).groups
    assert actual == [group.strip(".") or None for group in groups]
