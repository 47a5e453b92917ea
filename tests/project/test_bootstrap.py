"""`make install` selects the interpreter and creates the environment. Nothing is downloaded."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="requires make")
RUNNING_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    directory = tmp_path / "checkout"
    shutil.copytree(ROOT / "scripts", directory / "scripts")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, directory)
    (directory / ".python-version").write_text(f"{RUNNING_VERSION}\n")
    monkeypatch.chdir(directory)
    for name in ("MAKEFLAGS", "MAKELEVEL", "BIN", "VENV", "PYTHON"):
        monkeypatch.delenv(name, raising=False)
    return directory


def load_script():
    """The script's globals, which a test may modify."""
    return runpy.run_path("scripts/create_venv.py")["create_venv"].__globals__


def write_executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def write_foreign_environment(directory):
    write_executable(directory / "bin" / "python", "exit 1")
    (directory / "pyvenv.cfg").write_text("version = 3.9.0\n")


def test_missing_compiler_is_reported_in_one_line(checkout):
    result = subprocess.run(["make", "demo", "CXX=absent-c++"], capture_output=True, text=True)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 2
    assert "No C++ compiler (absent-c++) was found. Install g++ or clang" in line
    assert not (checkout / ".venv").exists()


def test_make_starts_a_shim_that_fails_inside_the_checkout(checkout, tmp_path, monkeypatch):
    shim = f'[ -f .python-version ] && exit 127\nexec "{sys.executable}" "$@"'
    monkeypatch.setenv("PATH", str(write_executable(tmp_path / "bin/python3", shim).parent), ":")
    command = ["make", "--dry-run", "install", "CXX=echo"]
    assert f'"{sys.executable}" scripts/create_venv.py' in subprocess.check_output(
        command, text=True
    )


def test_search_skips_a_failing_shim(checkout, tmp_path, monkeypatch):
    name = f"python{RUNNING_VERSION}"
    shim = write_executable(tmp_path / "shims" / name, "exit 127")
    python = write_executable(tmp_path / "bin" / name, "exit 0")
    monkeypatch.setenv("PATH", f"{shim.parent}:{python.parent}")
    monkeypatch.setattr(sys, "executable", str(shim))
    assert load_script()["find_python"]() == str(python)


def test_other_python_version_is_unsuitable(checkout):
    (checkout / ".python-version").write_text("3.0\n")
    assert not load_script()["is_suitable"](sys.executable)


def test_foreign_environment_is_renamed_and_missing_python_is_downloaded(checkout):
    write_foreign_environment(checkout / ".venv")
    script, prefixes = load_script(), []
    script["find_python"] = lambda: None
    script["download_python"] = lambda prefix: prefixes.append(prefix) or sys.executable

    for _ in range(2):  # the second call reuses the environment
        script["create_venv"](Path(".venv"))

    assert prefixes == [checkout / ".venv" / "base-python"]
    assert Path(".venv.1.bak/pyvenv.cfg").read_text() == "version = 3.9.0\n"
    assert f"version = {RUNNING_VERSION}." in Path(".venv/pyvenv.cfg").read_text()


def test_external_environment_and_other_directories_are_refused(checkout, tmp_path):
    write_foreign_environment(tmp_path / "external")
    for directory in (tmp_path / "external", checkout / "scripts"):
        expected = sorted(directory.rglob("*"))
        with pytest.raises(SystemExit, match="set another VENV"):
            load_script()["create_venv"](directory)
        assert sorted(directory.rglob("*")) == expected
