"""The package as users get it: built, installed elsewhere, and run without the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import CLASSIC, ROOT, SMALL_CODEBOOK, write_grains

OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]


def run_checked(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@pytest.mark.skipif(not shutil.which("git"), reason="requires git")
def test_wheel_and_git_url_install_the_same_working_command(tmp_path):
    source, pip = tmp_path / "source", [sys.executable, "-m", "pip"]
    for name in ("subcat_torch", "conf"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run_checked(*git, *step, cwd=source)
    run_checked(*pip, "wheel", *OFFLINE, "-w", tmp_path, source)
    origins = {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        run_checked(*pip, "install", *OFFLINE, "--no-compile", "--target", tmp_path / name, origin)
    shutil.rmtree(source)
    assert read_files(tmp_path / "wheel/subcat_torch") == read_files(tmp_path / "git/subcat_torch")

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "wheel")}}
    module_path = run_checked(
        sys.executable, "-c", "import subcat_torch as s; print(s.__file__)", **options
    )
    assert module_path.startswith(str(tmp_path / "wheel"))
    subcat = tmp_path / "wheel" / "bin" / "subcat"
    write_grains(tmp_path / "é (1), [x]", {"oak": 4, "ash": 4})
    assert "100.0%" in run_checked(subcat, "fit", "é (1), [x]", "-o", "model", *CLASSIC, **options)
    assert 'oak/0.png",oak,' in run_checked(subcat, "predict", "model", "é (1), [x]", **options)
    codebook_overrides = [f"codebook.{key}={value}" for key, value in SMALL_CODEBOOK.items()]
    data = ["dataset=folder", "dataset.root=é (1), [x]", "experiment=classic", "splits=1"]
    for name in origins:
        options["env"] = os.environ | {"PYTHONPATH": str(tmp_path / name)}
        command = (
            tmp_path / name / "bin" / "subcat",
            "train",
            *data,
            *codebook_overrides,
            f"out={name}_run",
        )
        assert "fused" in run_checked(*command, **options)
        assert (tmp_path / f"{name}_run" / "report.html").is_file()
