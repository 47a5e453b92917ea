import importlib.util

from numba import config

SOURCE = """from subcat_torch.utils.jit import compile_kernel
@compile_kernel()
def double(x):
    return 2 * x
"""


def test_kernel_compiles_without_a_writable_cache(tmp_path, monkeypatch):
    path = tmp_path / "kernels.py"
    path.write_text(SOURCE)
    (tmp_path / "__pycache__").touch()
    monkeypatch.setattr(config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"):
        monkeypatch.setenv(name, str(path))
    spec = importlib.util.spec_from_file_location("kernels", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert module.double(21) == 42
    assert module.double.stats.cache_path is None
