"""Create a virtual environment with the Python of `.python-version`, downloading it if necessary.

Usage: python scripts/create_venv.py DIRECTORY
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
VERSION = (ROOT / ".python-version").read_text().strip()
BASE_DIRECTORY_NAME = "base-python"  # of a downloaded interpreter, inside the environment
# Debian packages ensurepip and the headers separately. Some dependencies have no free-threaded
# wheels.
PROBE = f"""
import ensurepip, os, sys, sysconfig
sys.exit(not (
    sysconfig.get_python_version() == {VERSION!r}
    and os.path.isfile(os.path.join(sysconfig.get_path("include"), "Python.h"))
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
))
"""


def is_suitable(python: str | Path) -> bool:
    """Runs `python`, because a pyenv shim exists even for a version that is not installed."""
    try:
        return subprocess.run([python, "-c", PROBE], capture_output=True).returncode == 0
    except OSError:
        return False


def find_python() -> str | None:
    names = f"python{VERSION}", "python3"
    on_path = (shutil.which(name, path=entry) for name in names for entry in os.get_exec_path())
    return next(filter(is_suitable, filter(None, (sys.executable, *on_path))), None)


def download_python(prefix: Path) -> Path:
    print(f"Python {VERSION} was not found. Downloading it into {prefix}.", flush=True)
    with TemporaryDirectory() as temporary_directory:
        pip_python: str | Path = sys.executable
        if not find_spec("pip"):
            subprocess.run([sys.executable, "-m", "venv", temporary_directory], check=True)
            pip_python = Path(temporary_directory, "bin", "python")
        target = Path(temporary_directory, "packages")
        options = "--quiet", "--only-binary=:all:", "--target", target
        subprocess.run([pip_python, "-m", "pip", "install", *options, "py-rattler"], check=True)
        subprocess.run(
            [sys.executable, ROOT / "scripts" / "download_python.py", VERSION, prefix],
            env=os.environ | {"PYTHONPATH": str(target)},
            check=True,
        )
    return prefix / "bin" / f"python{VERSION}"


def back_up_environment(directory: Path) -> None:
    """Rename an environment of another Python. It may hold packages that the user installed."""
    if not directory.resolve().is_relative_to(ROOT):
        sys.exit(f"Error: {directory} is not an environment of Python {VERSION}; set another VENV.")
    candidates = (directory.with_name(f"{directory.name}.{index}.bak") for index in count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    directory.rename(backup_path)
    if not (ignore_file := backup_path / ".gitignore").exists():
        ignore_file.write_text("*\n")
    print(f"{directory} does not have Python {VERSION}. Renamed it to {backup_path}.", flush=True)


def create_venv(directory: Path) -> None:
    if (directory / "pyvenv.cfg").is_file():
        if is_suitable(python := directory / "bin" / "python"):
            if not (directory / "bin" / "pip").exists():  # uv makes environments without it
                subprocess.run([python, "-m", "ensurepip", "--default-pip"], check=True)
            return
        back_up_environment(directory)
    elif any(path.name != BASE_DIRECTORY_NAME for path in directory.glob("*")):
        sys.exit(f"Error: {directory} is not a virtual environment; set another VENV.")
    base_python = find_python() or download_python(directory.absolute() / BASE_DIRECTORY_NAME)
    subprocess.run([base_python, "-m", "venv", directory], check=True)


if __name__ == "__main__":
    try:
        create_venv(Path(sys.argv[1]))
    except subprocess.CalledProcessError:
        sys.exit(f"Error: cannot set up Python {VERSION}. Install it, and run make again.")
