"""Installs conda-forge's packages into a folder, on a machine without conda: conda_install.py FOLDER SPEC..."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(folder: str, *specs: str) -> None:
    packages = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(packages, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # The threads of py-rattler can crash Python while it shuts down.
