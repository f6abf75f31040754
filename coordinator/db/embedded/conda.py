"""A script that installs a conda-forge package: `python conda.py PREFIX MAJOR [PACKAGE]`."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def install_package(prefix: str, major: str, package: str = "postgresql") -> None:
    records = await solve(
        ["conda-forge"], [f"{package} {major}.*"], virtual_packages=VirtualPackage.detect()
    )
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_package(*sys.argv[1:]))
    except Exception as error:  # rattler's errors share no base class
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads may still be running, and can crash an orderly exit
