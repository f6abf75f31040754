"""The task of the workload `reclaim`, apart so that a runner imports nothing else."""

import os
import time
from pathlib import Path

from coordinator import Coordinator, current_job

co = Coordinator()


@co.task
def job(notes: str) -> None:
    """Notes its process and when it began. The first attempt waits to be ended."""
    with Path(notes).open("a") as file:
        print(os.getpid(), time.monotonic(), file=file)
    if current_job().attempt == 1:
        time.sleep(600)
