"""What a worker's process turns into when it had to end its handlers: see `forced_end`."""

import asyncio
import contextlib
import json
import os
import sys
import time
from typing import Any

import psutil

from coordinator.client.base import BaseClient
from coordinator.errors import CoordinatorError, DatabaseUnavailable
from coordinator.logs import printable
from coordinator.worker.forced_end import Restart
from coordinator.worker.link import Link, fitting
from coordinator.worker.outcomes import SHUT_DOWN, report

_TRIES_WHILE_FENCED = 50
_RETRY_SECONDS = 1.0
_DYING_SECONDS = 5.0


def take_over() -> dict[str, Any]:
    """Read the will that `turn_into` left, and end what the jobs started."""
    with os.fdopen(int(sys.argv[1])) as file:
        will: dict[str, Any] = json.load(file)
    if will["spared"] is not None:
        _kill_what_jobs_started(will["spared"])
    return will


def _kill_what_jobs_started(spared: list[int]) -> None:
    """A thread that is stuck is often waiting for a program, which would go on using the slot."""
    children, doomed = psutil.Process().children(), []
    for child in children:
        with contextlib.suppress(psutil.Error):
            if child.pid not in spared:
                doomed += [child, *child.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([child for child in children if child in doomed], _DYING_SECONDS)
    psutil.wait_procs(children, 0)  # those that ended with the worker's pipes


async def _hand_back(will: dict[str, Any]) -> None:
    core = BaseClient(will["dsn"], token=will["token"], schema=will["schema"])._core
    with contextlib.closing(Link(core, will["registration"])) as link:
        link.seen, reports = will["seen"], list(will["reports"])
        while reports:
            batch = reports[: fitting(reports)]
            # A handler's fenced transaction ends only once its server notices that we are gone.
            for _ in range(_TRIES_WHILE_FENCED):
                reply = await link.exchange(batch, want=0)
                if all(refusal["status"] != "busy" for refusal in reply.refused):
                    break
                await asyncio.sleep(0.1)
            link.seen = reply.seen
            del reports[: len(batch)]
            reports += [report(job["id"], job["token"], SHUT_DOWN) for job in reply.jobs]
        await link.unregister()


def main() -> None:
    will = take_over()
    restart = will["restart"]
    while True:
        try:
            asyncio.run(_hand_back(will))
        except CoordinatorError as error:
            if restart and isinstance(error, DatabaseUnavailable):
                time.sleep(_RETRY_SECONDS)  # a worker outlasts an outage, but cannot start in one
                continue
            problem = f"the jobs could not be given back, and will be recovered: {error}"
            print(f"coordinator: {printable(problem)}", file=sys.stderr, flush=True)
            if not restart:
                sys.exit(1)
        break
    if restart:
        Restart(**restart).run()
