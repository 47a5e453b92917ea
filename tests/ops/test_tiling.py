"""Tuned tile sizes are stored by GPU model and Triton version, and used only if they are valid."""

import pytest
import torch
from fake_cuda import GPU, FakeCudaMode

triton = pytest.importorskip("triton")
tiling = pytest.importorskip("subcat_torch.ops.cuda.tiling")

TUNED_OPTIONS = {"BLOCK": 128, "num_warps": 2}
TUNED = tiling.COMPACT | {("read", torch.float16): TUNED_OPTIONS}


@pytest.fixture(autouse=True)
def stored_tilings():
    with FakeCudaMode():
        tiling.save_tilings(GPU, TUNED)
        yield
    tiling.load_tilings.cache_clear()


def reload_tilings():
    tiling.load_tilings.cache_clear()
    return tiling.load_tilings(GPU)


def test_kernels_use_the_stored_tilings():
    assert reload_tilings() == TUNED
    data = torch.empty(1, dtype=torch.float16, device=GPU)
    assert tiling.get_tiling("read", data) == TUNED_OPTIONS


@pytest.mark.parametrize(
    "change", [(triton, "__version__", "0.1"), (torch.cuda, "get_device_name", lambda _: "a/b")]
)
def test_another_gpu_or_triton_version_gets_the_defaults(monkeypatch, change):
    with monkeypatch.context() as patch:
        patch.setattr(*change)
        assert reload_tilings() == tiling.COMPACT


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"128", b"100"),
        (b"128", b"128.0"),
        (b"128", b"[]"),
        (b"128", b"\xff"),
        (b"BLOCK_K", b"other"),
        (b"}\n}", b""),
        (None, b"[1]"),
    ],
)
def test_invalid_file_is_ignored(old, new):
    path = tiling.get_tilings_path(GPU)
    path.write_bytes(path.read_bytes().replace(old, new) if old else new)
    assert reload_tilings() == tiling.COMPACT
