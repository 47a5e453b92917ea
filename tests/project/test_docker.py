"""The Dockerfile and its pins agree with the project. No image is built."""

import re
import tomllib
from importlib.metadata import PackageNotFoundError, distribution

from helpers import ROOT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
IMAGE_ENVIRONMENT = {
    "python_version": PYTHON_VERSION,
    "python_full_version": f"{PYTHON_VERSION}.0",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "os_name": "posix",
    "extra": "",
}


def read_lines(name):
    lines = (ROOT / name).read_text("utf-8").replace("\\\n", " ").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def list_arguments(instruction):
    parts = (line.split(maxsplit=1) for line in read_lines("Dockerfile"))
    return [rest for word, rest in parts if word == instruction]


def read_pins():
    matches = {
        line: re.fullmatch(r"([\w.-]+)==([\w.]+)", line) for line in read_lines("constraints.txt")
    }
    assert not [line for line, pin in matches.items() if not pin]
    return {canonicalize_name(pin[1]): pin[2] for pin in matches.values()}


def list_requirements(name, version):
    """Empty unless the pinned version is the installed one."""
    try:
        installed = distribution(name)
    except PackageNotFoundError:
        return []
    return (installed.requires or []) if installed.version == version else []


def test_constraints_satisfy_every_requirement():
    project, pinned = PYPROJECT["project"], read_pins()
    requirements = [*project["dependencies"], *project["optional-dependencies"]["gpu"]]
    requirements += PYPROJECT["build-system"]["requires"]
    requirements += [
        requirement for pin in pinned.items() for requirement in list_requirements(*pin)
    ]
    for requirement in map(Requirement, requirements):
        name = canonicalize_name(requirement.name)
        if not requirement.marker or requirement.marker.evaluate(IMAGE_ENVIRONMENT):
            assert name in pinned and pinned[name] in requirement.specifier, requirement
    assert "faiss-cpu" not in pinned


def test_base_image_python_satisfies_requires_python():
    (base,) = list_arguments("FROM")
    assert base == f"python:{PYTHON_VERSION}-slim"
    assert PYTHON_VERSION in SpecifierSet(PYPROJECT["project"]["requires-python"])


def test_build_context_contains_the_wheel_sources():
    copied = {source for step in list_arguments("COPY") for source in step.split()[:-1]}
    wheel = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {*wheel["packages"], *wheel["force-include"], PYPROJECT["project"]["readme"]} <= copied
    assert copied == {line[1:] for line in read_lines(".dockerignore") if line.startswith("!")}
    assert all((ROOT / source).exists() for source in copied)
