"""The client processes of a run, kept running as a service manager would keep them."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import time_machine

from coordinator import cli
from tests.chaos import journal

# Forking from a process that has the libraries loaded makes a restart cheap.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "tests.chaos.actors",
        "tests.chaos.keyed",
        "tests.chaos.lab",
        *(f"coordinator.cli.{name}" for name in ("host", "runner", "serve", "worker")),
    ]
)


def command(*arguments):
    sys.argv = ["coordinator", *map(str, arguments)]
    cli.main()


def _live(environment, program, arguments):
    os.environ.update(environment)
    os.setpgid(0, 0)  # Ctrl-C is for the harness
    output = os.open(_path("log"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    for stream in (1, 2):
        os.dup2(output, stream)
    threading.Thread(target=_follow_harness, daemon=True).start()
    program(*arguments)


def _path(suffix):
    return Path(os.environ[journal.FOLDER], f"{os.environ[journal.ACTOR]}.{suffix}")


def _follow_harness():
    """Set this process's wall clock as told, and die with the harness."""
    harness, told, skew, travel = multiprocessing.parent_process(), _path("skew"), 0.0, None
    while harness.is_alive():
        if told.exists() and (wanted := float(told.read_text())) != skew:
            if travel:
                travel.stop()
            skew, travel = wanted, time_machine.travel(time.time() + wanted)
            travel.start()
        harness.join(0.25)
    os._exit(1)


class Actor:
    def __init__(self, name, environment, program, *arguments):
        self.name = name
        self.starts = 0
        self.afflicted = threading.Lock()  # held by the fault that is at work on it
        self._environment = environment | {journal.ACTOR: name}
        self._program, self._arguments = program, arguments
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    @property
    def alive(self):
        return bool(self._process and self._process.is_alive())

    @property
    def status(self):
        """None until it has exited."""
        return self._process and self._process.exitcode

    def revive(self):
        if self.alive:
            return
        if self._process and self._process.exitcode != -signal.SIGKILL:
            journal.note("exit", process=self.name, status=self._process.exitcode)
        self.starts += 1
        seed = f"{self._environment['CHAOS_SEED']}-{self.name}-{self.starts}"
        environment = self._environment | {"CHAOS_SEED": seed}
        self._process = _context.Process(
            target=_live, args=[environment, self._program, self._arguments]
        )
        self._process.start()

    def signal(self, number):
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.join()

    def skew(self, seconds):
        draft = Path(self._environment[journal.FOLDER], f"{self.name}.draft")
        draft.write_text(str(seconds))
        draft.rename(draft.with_suffix(".skew"))
