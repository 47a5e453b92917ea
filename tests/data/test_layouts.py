"""Dataset layouts, and the splits that protocols derive from them."""

import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from helpers import load_dataset_settings

from subcat_torch import InputError
from subcat_torch.config.compose import compose_settings
from subcat_torch.data.image import ImageRecord, ImageSource
from subcat_torch.data.layouts import read_dataset
from subcat_torch.data.scan import DatasetScan
from subcat_torch.experiment.protocols import load_protocol


def write_images(root, *names):
    """Write a distinct small image for each name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(list(name.encode())).integers(0, 256, (16, 16), np.uint8)
        (root / name).write_bytes(cv2.imencode(".png", noise)[1])
    return root


def write_dtd(root, joint_lines=None):
    write_images(root / "images", *(f"{label}/{n}.jpg" for label in "ab" for n in range(3)))
    (root / "labels").mkdir()
    for n, part in enumerate(("train", "val", "test")):
        (root / "labels" / f"{part}1.txt").write_text(f"a/{n}.jpg\nb/{n}.jpg\n")
    if joint_lines:
        (root / "labels" / "labels_joint_anno.txt").write_text("\n".join(joint_lines))
    return root


def load_splits(name, root, numbers=None, seed=0):
    settings = compose_settings({"features": "lbp", "seed": seed})
    return load_protocol(load_dataset_settings(name, root=root), numbers, settings).splits


def get_filenames(examples):
    return {example.image.path.name for example in examples}


def test_dtd_trains_on_train_and_val(tmp_path):
    files = [f"{label}/{label}_{n}.jpg" for label in ("banded", "woven") for n in range(3)]
    write_images(tmp_path / "dtd" / "images", *files, "woven/.directory")
    (tmp_path / "dtd" / "labels").mkdir()
    for split in (1, 2):
        for n, part in enumerate(("train", "val", "test"), split):
            content = "\r\n".join(files[n % 3 :: 3]) + "\r\n"
            (tmp_path / "dtd" / "labels" / f"{part}{split}.txt").write_text(content, "utf-8-sig")
    first, second = load_splits("dtd", tmp_path)
    assert get_filenames(first.test) == {"banded_0.jpg", "woven_0.jpg"}
    assert get_filenames(second.train) == {
        "banded_0.jpg",
        "banded_2.jpg",
        "woven_0.jpg",
        "woven_2.jpg",
    }


def test_dtd_official_lists_partition_dataset(shared_data, tmp_path):
    shutil.copytree(shared_data / "dtd-official-splits", tmp_path / "labels")
    dataset = read_dataset(load_dataset_settings("dtd", root=tmp_path))
    assert (len(dataset.paths), len(set(dataset.labels))) == (5640, 47)
    assert list(dataset.predefined_splits) == list(range(1, 11))
    for train, test in dataset.predefined_splits.values():
        assert (len(train), len(test), len({*train, *test})) == (3760, 1880, 5640)


@pytest.mark.parametrize(
    ("name", "directory", "train", "test"),
    [("fmd", "fmd", 500, 500), ("kth_tips2b", "kth-tips2-b-jpeg", 1188, 3564)],
)
def test_real_datasets_have_published_split_sizes(
    shared_data, name, directory, train, test, monkeypatch
):
    def scan_without_decoding(paths, settings, device):
        records = (ImageRecord(ImageSource(path), str(path)) for path in paths)
        return DatasetScan(dict(enumerate(records)), {})

    monkeypatch.setattr("subcat_torch.experiment.protocols.scan_for_model", scan_without_decoding)
    splits = load_splits(name, shared_data / directory)
    assert [(len(split.train), len(split.test)) for split in splits] == [(train, test)] * 4


def test_fmd_halves_classes_and_ignores_masks_and_system_files(tmp_path):
    images = [f"{label}/{label}{n}.JPG" for label in "ab" for n in range(10)]
    write_images(
        tmp_path / "image", *images, "a/Thumbs.db", "a/notes.m", "a/._a0.JPG", ".git/x.png"
    )
    write_images(tmp_path / "mask", *images)
    splits = load_splits("fmd", tmp_path)
    for split in splits:
        assert Counter(example.label for example in split.train) == {"a": 5, "b": 5}
        assert len(get_filenames(split.train) | get_filenames(split.test)) == 20
    assert len({frozenset(get_filenames(split.train)) for split in splits}) == 4
    assert load_splits("fmd", tmp_path, [3]) == [splits[2]]
    assert load_splits("fmd", tmp_path, [3], seed=1) != [splits[2]]


def test_kth_trains_on_one_sample(tmp_path):
    files = [f"{c}/sample_{s}/{s}{n}.png" for c in "xy" for s in "abcd" for n in range(2)]
    splits = load_splits("kth_tips2b", write_images(tmp_path / "KTH-TIPS2-b", *files).parent)
    assert [get_filenames(split.train) for split in splits] == [
        {f"{s}0.png", f"{s}1.png"} for s in "abcd"
    ]
    assert all(len(split.test) == 12 for split in splits)
    assert len({example.group_id for example in splits[0].train}) == 2


def test_train_and_test_directories_define_one_split(tmp_path):
    write_images(
        tmp_path, *(f"{part}/{c}/{part}.png" for part in ("train", "val", "test") for c in "ab")
    )
    (split,) = load_splits("folder", tmp_path)
    assert (get_filenames(split.train), get_filenames(split.test)) == (
        {"train.png", "val.png"},
        {"test.png"},
    )


def test_cross_validation_keeps_duplicates_and_groups_together(tmp_path):
    write_images(tmp_path, *(f"a/a{n}.png" for n in range(10)), "lone/x/l1.png", "lone/x/l2.png")
    write_images(tmp_path, *(f"b/specimen{s}/b{s}{n}.png" for s in range(3) for n in range(4)))
    for n in range(10):
        shutil.copy(tmp_path / f"a/a{n}.png", tmp_path / f"a/a{n} (copy).png")
    settings = compose_settings({"features": "lbp"})
    protocol = load_protocol(load_dataset_settings("folder", root=tmp_path), None, settings)
    splits = protocol.splits
    assert len(splits) == 5
    assert protocol.notes == ["Not tested, for lack of a second specimen: lone."]
    assert (
        len({e for split in splits for e in split.test}) == sum(len(s.test) for s in splits) == 32
    )
    for split in splits:
        assert not {name[:2] for name in get_filenames(split.train)} & {
            n[:2] for n in get_filenames(split.test)
        }


def test_wrapper_directory_is_not_a_group(tmp_path):
    write_images(tmp_path, *(f"{label}/photos/{n}.png" for label in "ab" for n in range(5)))
    assert [len(split.test) for split in load_splits("folder", tmp_path)] == [2] * 5


def test_test_directory_does_not_affect_training_groups(tmp_path):
    write_images(tmp_path, *(f"train/{label}/day1/{n}.png" for label in "ab" for n in range(2)))
    before = load_splits("folder", write_images(tmp_path, "test/a/day1/0.png"))[0].train
    assert load_splits("folder", write_images(tmp_path, "test/a/day2/0.png"))[0].train == before


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("folder", ["1.png", "2.png"], "one per class"),
        ("folder", ["a/1.png", "a/2.png"], "one class, 'a'"),
        ("folder", ["a/1.png", "b/1.png"], "second image"),
        ("folder", ["a/x/1.png", "a/x/2.png", "b/x/1.png", "b/x/2.png"], "second image"),
        ("folder", ["train/a/1.png", "train/b/1.png", "test/c/1.png"], "no training images of c"),
        ("dtd", ["a/1.png", "b/1.png"], "labels/train1.txt"),
        ("kth_tips2b", ["a/1.png", "b/1.png"], "CLASS/sample_X"),
        ("kth_tips", ["a/sample_a/1.png", "b/sample_a/1.png"], "have the same name"),
        ("umd", ["1.png", "2.png"], "one per class"),
    ],
)
def test_layout_error_names_cause(tmp_path, name, files, message):
    with pytest.raises(InputError, match=message):
        load_splits(name, write_images(tmp_path, *files))


def test_validation_images_remain_in_training_set(tmp_path):
    (split,) = load_splits("dtd", write_dtd(tmp_path / "dtd"))
    assert {path.name for path in split.validation} == {"1.jpg"}
    assert len(split.validation) == 2
    assert split.validation < {example.image.path for example in split.train}
    for parts, expected in [(["train", "val", "test"], {"val.png"}), (["train", "val"], set())]:
        root = write_images(
            tmp_path / parts[-1], *(f"{p}/{c}/{p}.png" for p in parts for c in "ab")
        )
        assert {path.name for path in load_splits("folder", root)[0].validation} == expected


def test_joint_labels_exclude_primary_label(tmp_path):
    lines = ["a/0.jpg b a ", "a/1.jpg a ", "a/2.jpg ", "b/0.jpg b ", "b/1.jpg a ", "b/2.jpg b "]
    root = write_dtd(tmp_path, [*lines, "unlisted/0.jpg unlisted "])
    dataset = read_dataset(load_dataset_settings("dtd", root=root, joint=True))
    extra_labels = {dataset.paths[index]: labels for index, labels in dataset.extra_labels.items()}
    assert extra_labels == {root / "images/a/0.jpg": ("b",), root / "images/b/1.jpg": ("a",)}
    assert read_dataset(load_dataset_settings("dtd", root=root)).extra_labels == {}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (None, "no file .*labels_joint_anno.txt"),
        (["a/0.jpg a "], "no line for a/1.jpg"),
        ([f"{c}/{n}.jpg c " for c in "ab" for n in range(3)], "a/0.jpg: .* no class called c"),
        (["a/0.jpg a ", "a b"], "line 2"),
    ],
)
def test_joint_label_error_names_cause(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read_dataset(load_dataset_settings("dtd", root=write_dtd(tmp_path, lines), joint=True))


def test_joint_labels_require_lists_layout():
    with pytest.raises(InputError, match="layout=lists"):
        load_dataset_settings("fmd", joint=True)


def test_kth_tips2a_tests_on_one_sample(tmp_path):
    files = [f"KTH-TIPS2-a/{c}/sample_{s}/{s}.png" for c in "xy" for s in "abcd"]
    splits = load_splits("kth_tips2a", write_images(tmp_path, *files))
    assert [get_filenames(split.test) for split in splits] == [{f"{s}.png"} for s in "abcd"]
    assert all(len(split.train) == 6 for split in splits)


@pytest.mark.parametrize(
    ("name", "directories"),
    [
        ("kth_tips", ["KTH_TIPS/cork", "KTH_TIPS/linen"]),
        ("curet", ["curetcol/sample01", "curetcol/sample02"]),
        ("uiuc", ["T01-T05/T01_bark1", "T01-T05/T02_bark2", "T06-T10/T06_wood3"]),
        ("umd", ["textures-1/1", "textures-1/2", "textures-2/13"]),
    ],
)
def test_halves_are_independent_of_archive_nesting(tmp_path, name, directories):
    classes = [directory.split("/")[1] for directory in directories]
    actual = []
    for root, class_directories in (
        (tmp_path / "wrapped", directories),
        (tmp_path / "bare", classes),
    ):
        write_images(
            root,
            *(
                f"{class_directory}/{n}.png"
                for class_directory in class_directories
                for n in range(6)
            ),
        )
        splits = load_splits(
            name, write_images(root, "cover.png", f"{class_directories[0]}/Thumbs.db")
        )
        actual.append([[(e.label, e.image.path.name) for e in split.test] for split in splits])
    assert actual[0] == actual[1]
    assert len(actual[0]) == 20
    assert Counter(label for label, _ in actual[0][0]) == dict.fromkeys(classes, 3)
