"""Installs conda-forge packages without conda: conda_install.py SPEC_FILE PREFIX."""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def main(spec_file: Path, prefix: Path) -> None:
    specs = spec_file.read_text(encoding="utf-8").split()
    packages = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(packages, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()))
