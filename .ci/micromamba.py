"""Install conda-forge's micromamba under a folder, with nothing but PyPI's py-rattler: `micromamba.py FOLDER`."""

import asyncio
import sys

import rattler


async def main(folder):
    records = await rattler.solve(["conda-forge"], ["micromamba"], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


asyncio.run(main(sys.argv[1]))
