import logging
import os
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from subcat_torch.ops import dispatch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


class Backend(NamedTuple):
    device: str
    fused: bool


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _select_backend(name, monkeypatch):
    if name == "interpreter":
        pytest.importorskip("triton")
        if HAS_GPU:
            pytest.skip("the kernels run on the GPU itself")
        monkeypatch.setitem(dispatch._BACKENDS, "cpu", "cuda")
    return Backend("cuda" if name.startswith("cuda") else "cpu", not name.endswith("portable"))


COMPILED = ["portable", "numba"]
COMPILED += [pytest.param(name, marks=pytest.mark.cuda) for name in ("cuda", "cuda-portable")]


@pytest.fixture(params=[*COMPILED, "interpreter"])
def backend(request, monkeypatch):
    """Every backend of a routine that has fused kernels."""
    return _select_backend(request.param, monkeypatch)


@pytest.fixture(params=COMPILED)
def quick_backend(request, monkeypatch):
    """The same without Triton's interpreter, for work that would take it minutes."""
    return _select_backend(request.param, monkeypatch)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def triton_device(request, monkeypatch):
    """The device that Triton's kernels run on. It has no index, as when a user writes "cuda"."""
    return torch.device(_select_backend(request.param, monkeypatch).device)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SUBCAT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def textures(tmp_path_factory):
    """Six classes of twelve small images. Tests must not change it."""
    from subcat_torch.data.synthetic import write_textures

    directory = tmp_path_factory.mktemp("textures")
    write_textures(directory, per_class=12, side=48)
    return directory


@pytest.fixture
def labeled_images(textures):
    paths = sorted(textures.glob("*/*.png"))
    return paths, [path.parent.name for path in paths]


@pytest.fixture(scope="session")
def shared_data():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the real datasets")
    return directory


@pytest.fixture(scope="session")
def resnet_weights(tmp_path_factory):
    """A small network with random weights, so that no test needs a download."""
    import timm
    from safetensors.torch import save_file

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "resnet10t.safetensors"
    save_file(timm.create_model("resnet10t").state_dict(), path)
    return path


@pytest.fixture
def subcat(monkeypatch, tmp_path, capsys):
    """The command, run in this process from a temporary directory."""
    from subcat_torch.cli.command import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["subcat", *map(str, arguments)])
        code = 0
        try:
            main()
        except SystemExit as exit_request:
            code = exit_request.code or 0
        out, err = capsys.readouterr()
        result = (
            CommandResult(1, out, err + code)
            if isinstance(code, str)
            else CommandResult(code, out, err)
        )
        assert result.status == status, result
        return result

    return run_command


@pytest.fixture(autouse=True)
def restore_logging():
    """Commands configure the package's logger for the whole process."""
    yield
    logger = logging.getLogger("subcat_torch")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def decoded_paths(monkeypatch):
    """The path of each image whose pixels were read for its features, once per pass."""
    from subcat_torch.data.image import ImageRecord

    paths, read_views = [], ImageRecord.read_views

    def record_path(image, detail_side):
        paths.append(image.path)
        return read_views(image, detail_side)

    monkeypatch.setattr(ImageRecord, "read_views", record_path)
    return paths
