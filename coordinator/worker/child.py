"""The program of a child process: run the jobs that the worker sends, one at a time."""

import asyncio
import contextlib
import contextvars
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Coroutine
from typing import Any

from coordinator.worker import django_connections, garbage, offloads
from coordinator.worker.authority import act_through_service
from coordinator.worker.children import LENGTH, frame
from coordinator.worker.forks import catch_stop_signals
from coordinator.worker.handlers import call_async, call_plain
from coordinator.worker.hooks import settle
from coordinator.worker.job import RunningJob, running
from coordinator.worker.loading import Location, load
from coordinator.worker.outcomes import Outcome, describe
from coordinator.worker.tasks import Task


class Server:
    def __init__(self) -> None:
        self._tasks: dict[Location, Task[..., Any]] = {}
        self._runner = asyncio.Runner()  # one loop for life, so that async clients can be kept

    def load(self, location: Location) -> str | None:
        """Import a task. Returns what went wrong, if anything."""
        try:
            task = load(location)
            task._arguments  # noqa: B018 (built before the job's time starts to count)
            if not self._tasks:
                offloads.watch(self._runner.get_loop())
                for hook in task._host._hooks.child_startup:
                    # Called outside the loop, as a plain handler is: Django insists on that.
                    self._runner.run(settle(hook()))
        except BaseException as error:
            return describe(error)
        self._tasks[location] = task
        return None

    def run(self, location: Location, grant: dict[str, Any]) -> Outcome:
        start = garbage.mark()
        job = RunningJob(self._tasks[location], grant, None)
        if url := grant.get("service"):  # the worker is a runner
            act_through_service(job._core, url)
        if django_connections.in_use():
            django_connections.close_stale(before_job=True)
        outcome = contextvars.copy_context().run(self._call, job)
        job._end()
        if django_connections.in_use():
            django_connections.close_stale(before_job=False)
        if outcome._failed:
            gc.collect(garbage.generation_since(start))
        return outcome

    def _call(self, job: RunningJob) -> Outcome:
        running.set(job)
        if job._task._is_async:
            return self._finish(job, call_async(job))
        return call_plain(job, self._finish)

    def _finish(self, _: RunningJob, rest: Coroutine[Any, Any, Outcome]) -> Outcome:
        return self._runner.run(rest, context=contextvars.copy_context())


def _die_with_worker(lifeline: int) -> None:
    """Kill this process group when the worker's end of `lifeline` closes."""
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        # The kernel sends the signal itself, so it works while a handler holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="coordinator-lifeline", daemon=True).start()


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    _die_with_worker(int(sys.argv[2]))
    # A service manager may signal every process of the unit; draining is the worker's decision.
    # Unlike SIG_IGN, a handler is not inherited by the programs that a job starts.
    catch_stop_signals(lambda *_: None)
    server, requests = Server(), channel.makefile("rb")
    while header := requests.read(LENGTH.size):
        location, grant = pickle.loads(requests.read(*LENGTH.unpack(header)))
        reply = server.load(location) if grant is None else server.run(location, grant)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):  # the handler may have closed or replaced it
                stream.flush()
        channel.sendall(frame(reply))
