import shutil
from pathlib import Path

import pytest
from attribute_fixtures import WORD_MODEL_SETTINGS
from helpers import parse_csv_rows, write_grains

from subcat_torch.attributes import default_model
from subcat_torch.data import layouts
from subcat_torch.data.download import DownloadError


@pytest.fixture
def dtd(tmp_path, monkeypatch):
    """A generated DTD, in which every `lined` image is also `woven`. Downloads fail."""
    root = tmp_path / "unpacked" / "dtd"
    paths = write_grains(root / "images", {"lined": 9, "woven": 9, "zigzagged": 9})
    names = [path.relative_to(root / "images").as_posix() for path in paths]
    (root / "labels").mkdir()
    for start, part in enumerate(("train", "val", "test")):
        (root / "labels" / f"{part}1.txt").write_text("\n".join(names[start::3]))
    lines = [f"{name} {name.split('/')[0]}{' woven' * ('lined' in name)}" for name in names]
    (root / layouts.JOINT_LABELS).write_text("\n".join(lines))

    def fail_download(*_):
        raise DownloadError("The network is unreachable.")

    monkeypatch.setattr(default_model, "SETTINGS", WORD_MODEL_SETTINGS)
    monkeypatch.setattr(layouts, "download_dataset", fail_download)
    return root


def test_default_model_path_matches_release_0_4_0(cache):
    """Another name would make every user download DTD and fit the model again."""
    assert (
        default_model.get_default_model_path() == cache / "attributes/dtd-8967d724b4cd.safetensors"
    )


def test_default_model_is_downloaded_and_fitted_once(subcat, dtd, cache, monkeypatch):
    downloads = []
    monkeypatch.setattr(
        layouts,
        "download_dataset",
        lambda *arguments: downloads.append(arguments) or dtd.parent,
    )
    (image,) = write_grains("new", {"a": 1}, first_seed=50)
    first = subcat("describe", image)
    assert "downloads DTD" in first.err
    (row,) = parse_csv_rows(first)
    presence = {row[f"word{rank}"]: float(row[f"probability{rank}"]) for rank in ("", "_2", "_3")}
    assert min(presence["lined"], presence["woven"]) > 0.5 > presence["zigzagged"]
    assert subcat("describe", image) == first._replace(err="")
    assert parse_csv_rows(subcat("search", "new", "--words=lined"))[0]["path"] == str(image)
    assert len(downloads) == 1

    (model,) = cache.glob("attributes/*.safetensors")
    model.write_bytes(model.read_bytes()[:-9])
    assert subcat("describe", image).out == first.out


def test_default_model_needs_local_files_only_once(subcat, dtd, monkeypatch, resnet_weights):
    backbone = {"name": "resnet10t", "size": 32}
    monkeypatch.setattr(default_model, "SETTINGS", {"experiment": "fast", "backbone": backbone})
    (dtd / layouts.JOINT_LABELS).unlink()
    (image,) = write_grains("new", {"a": 1}, first_seed=50)
    weights = Path(shutil.copy(resnet_weights, "weights.safetensors"))
    first = subcat("describe", image, "--dtd", dtd.parent, "--weights", weights)
    assert "only its directory's word" in first.err
    assert "downloads" not in first.err
    weights.unlink()
    shutil.rmtree(dtd)
    monkeypatch.setattr(default_model, "fit_default_model", None)
    assert subcat("describe", image).out == first.out
    assert "already fitted" in subcat("describe", image, "--dtd", dtd.parent).err


def test_default_model_errors_name_the_cause(subcat, dtd, cache):
    assert "no directory or file absent.png" in subcat("describe", "absent.png", status=1).err
    assert not cache.exists()
    assert "no directory absent" in subcat("describe", dtd, "--dtd=absent", status=1).err
    assert "point --dtd at an unpacked copy" in subcat("describe", dtd, status=1).err
