"""Ending handlers that cannot be stopped, and only then giving their jobs back.

Giving a job back first would let its next attempt start beside it. Just exiting would cost the
others an attempt and idle their slots for a lease time. `exec` ends every thread at once, and
leaves a process, still the one that a service manager waits for, to report.
"""

import contextlib
import json
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from coordinator.errors import CoordinatorError, DatabaseUnavailable
from coordinator.logs import printable
from coordinator.process.output import flush_output
from coordinator.process.supervision import last_grace_ends

UNWIND_SECONDS = 3.0  # for a handler that was told to stop
_RETRY_SECONDS = 1.0
_KILL_WAIT_SECONDS = 5.0
_CODE = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _after_exec; _after_exec()"


@dataclass
class Invocation:
    """How this process was started. Make it before the application can change any of this."""

    argv: list[str] = field(default_factory=lambda: [sys.executable, *sys.orig_argv[1:]])
    directory: Path = field(default_factory=Path.cwd)
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))
    kept_children: list[int] = field(default_factory=list)
    """The child processes that no job started."""

    def keep_present_children(self) -> None:
        import psutil  # which a client need not pay for

        self.kept_children = [child.pid for child in psutil.Process().children()]


def exit_deadline(deadline: float) -> float:
    """`deadline`, or later while a stopped command has its own grace, in which to save its work."""
    return max(deadline, last_grace_ends() + UNWIND_SECONDS)


def force_exit(
    give_back: Callable[..., None],
    arguments: list[Any],
    invocation: Invocation | None,
    *,
    restart: bool,
) -> NoReturn:
    """End every thread, call `give_back(*arguments)`, and exit or start afresh.

    `invocation` says that the process does nothing but run jobs, so what they started is killed.
    """
    try:
        flushing = threading.Thread(target=flush_output, daemon=True)
        flushing.start()
        flushing.join(1)  # a handler that is stuck in `print` holds the stream's lock
        # `exec` drops our handler but keeps this mask, so a further stop cannot cut the report off.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        with tempfile.TemporaryFile() as file:  # nameless, since it holds secrets
            # As JSON, since a name may be of the program's own class, such as a StrEnum.
            pickle.dump((give_back, json.dumps(arguments), invocation, restart), file)
            file.seek(0)
            os.set_inheritable(file.fileno(), True)
            argv = [str(file.fileno()), *map(str, sys.path)]
            os.execv(sys.executable, [sys.executable, "-c", _CODE, *argv])
    except Exception as error:
        _say_not_given_back(error)
    finally:
        os._exit(1)


def _after_exec() -> None:
    with os.fdopen(int(sys.argv[1]), "rb") as file:
        give_back, arguments, invocation, restart = pickle.load(file)
    if invocation:
        _kill_what_jobs_started(invocation.kept_children)

    def restarting() -> bool:
        return bool(restart) and signal.SIGTERM not in signal.sigpending()

    while True:
        try:
            give_back(*json.loads(arguments))
        except CoordinatorError as error:
            if restarting() and isinstance(error, DatabaseUnavailable):
                time.sleep(_RETRY_SECONDS)  # a worker outlasts an outage, but cannot start in one
                continue
            _say_not_given_back(error)
            if not restarting():
                sys.exit(1)
        break
    if restarting():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        os.chdir(invocation.directory)
        os.execve(sys.executable, invocation.argv, invocation.environment)


def _say_not_given_back(error: Exception) -> None:
    problem = f"the jobs could not be given back, and will be recovered: {error}"
    print(f"coordinator: {printable(problem)}", file=sys.stderr, flush=True)


def _kill_what_jobs_started(kept_children: list[int]) -> None:
    """A thread that is stuck is often waiting for a program, which would go on using the slot."""
    import psutil

    children, killed = psutil.Process().children(), []
    for child in children:
        with contextlib.suppress(psutil.Error):
            if child.pid not in kept_children:
                killed += [child, *child.children(recursive=True)]
    for process in killed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([child for child in children if child in killed], _KILL_WAIT_SECONDS)
    psutil.wait_procs(children, 0)  # those that ended with the worker's pipes
