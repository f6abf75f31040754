"""The job of a run, which notes where and when it ran."""

import asyncio
import contextlib
import os
from pathlib import Path

from coordinator import Coordinator, current_job
from tests.chaos import journal

co = Coordinator()


@co.task
async def work(seconds: float = 0, hold: str = "") -> str:
    """Goes on for as long as the file `hold` exists, and writes its machine's name there."""
    machine = os.environ["COORDINATOR_MACHINE"]
    journal.note("began", job=current_job().id, machine=machine)
    try:
        await asyncio.sleep(seconds)
        with contextlib.suppress(FileNotFoundError), open(hold, "r+") as file:  # noqa: PTH123
            file.write(machine.ljust(100))
        while hold and Path(hold).exists():
            await asyncio.sleep(0.2)
        journal.note("finished", job=current_job().id, machine=machine)
        return machine
    finally:
        journal.note("left", machine=machine)
