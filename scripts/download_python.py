"""Install conda-forge's build of CPython. create_venv.py runs this with py-rattler on the path.

Usage: python scripts/download_python.py VERSION PREFIX
"""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def install_python(version: str, prefix: str) -> None:
    abi_tag = f"cp{version.replace('.', '')}"  # excludes the free-threaded build
    specs = [f"python {version}.*", f"python_abi {version}.* *_{abi_tag}"]
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(install_python(*sys.argv[1:]))
    except Exception as error:  # rattler's exceptions have no common base class
        sys.exit(f"The download failed: {error}")
