"""Stopping handlers that cannot be stopped, and only then giving their jobs back.

Giving a job back first would let its successor start beside it. Just exiting would cost the others
an attempt and idle their slots for a lease time. `exec` ends every thread at once, and leaves a
process, still the one that a supervisor waits for, to report: see `handback`.
"""

import asyncio
import concurrent.futures
import contextlib
import json
import logging
import os
import sys
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from coordinator.worker.lifecycle import Worker

logger = logging.getLogger("coordinator.worker")


@dataclass
class Restart:
    """How to run this program again. Make it before the application can change any of this."""

    argv: list[str] = field(default_factory=lambda: [sys.executable, *sys.orig_argv[1:]])
    directory: str = field(default_factory=lambda: str(Path.cwd()))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    spared: list[int] = field(default_factory=list)
    """The child processes that no job started."""

    def spare_present_children(self) -> None:
        import psutil  # which a client need not pay for

        self.spared = [child.pid for child in psutil.Process().children()]

    def run(self) -> NoReturn:
        os.chdir(self.directory)
        os.execve(sys.executable, self.argv, self.environment)


def turn_into(module: str, will: dict[str, Any]) -> NoReturn:
    """Replace this process by the module's `main()`, which gets the will from `take_over`."""
    boot = f"import sys; sys.path[:] = sys.argv[2:]; import {module} as m; m.main()"
    with tempfile.TemporaryFile("w+") as file:  # nameless, since it holds secrets
        json.dump(will, file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        arguments = [str(file.fileno()), *map(str, sys.path)]
        os.execv(sys.executable, [sys.executable, "-c", boot, *arguments])


def end_process(worker: "Worker", hook_seconds: float) -> NoReturn:
    """Call it from a thread of its own, since a handler or a hook may be blocking the loop."""
    try:
        link, exchange = worker._link, worker._exchange
        if link and exchange and worker._loop:
            hooks = asyncio.run_coroutine_threadsafe(worker._run_shutdown_hooks(), worker._loop)
            concurrent.futures.wait([hooks], hook_seconds)
            transport, restart = worker._coordinator._core.transport, worker._restart
            will = {
                "dsn": transport.dsn,
                "token": transport.token,
                "schema": transport.schema,
                "registration": link.registration,
                "seen": link.seen,
                "reports": exchange.last_reports(),
                "spared": restart and restart.spared,
                "restart": asdict(restart) if restart and worker._stop_by is None else None,
            }
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            turn_into("coordinator.worker.handback", will)
    except Exception:
        logger.exception("the jobs could not be given back, and will be recovered")
    os._exit(1)
