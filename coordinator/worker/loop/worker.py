"""A worker from start to stop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypedDict

from coordinator.client.options import options_json, seconds
from coordinator.errors import ConfigurationError, InvalidArgument
from coordinator.process.forced_exit import UNWIND_SECONDS, Invocation, exit_deadline, force_exit
from coordinator.process.signals import Signals, watching_stop_signals
from coordinator.worker.app import App
from coordinator.worker.execution.executor import Executor
from coordinator.worker.execution.loading import importing
from coordinator.worker.loop.calls import WorkerCalls
from coordinator.worker.loop.exchange import Exchange
from coordinator.worker.loop.give_back import give_back
from coordinator.worker.loop.host import HostWatch
from coordinator.worker.tasks.task import Task

log = logging.getLogger("coordinator.worker")

DEFAULT_CONCURRENCY = 8
MAX_CONCURRENCY = 100_000

_POLL_SECONDS = 0.1
_HURRIED_UNWIND_SECONDS = 1.0  # after a second signal

_running: set["Worker"] = set()


class WorkOptions(TypedDict, total=False):
    """The keyword arguments of `work`, as `Worker` takes them."""

    until_empty: bool
    resources: Sequence[str] | None
    tasks: Sequence[str] | None
    grace: float | timedelta
    processes: bool
    host: str | None
    address: str | None
    release: str | None
    handle_signals: bool


class Worker:
    """Runs a coordinator's tasks, once. Made by `Coordinator.worker`."""

    def __init__(
        self,
        app: App,
        concurrency: int = DEFAULT_CONCURRENCY,
        *,
        until_empty: bool = False,
        resources: Sequence[str] | None = None,
        tasks: Sequence[str] | None = None,
        grace: float | timedelta = 25,
        processes: bool = False,
        host: str | None = None,
        address: str | None = None,
        release: str | None = None,
        handle_signals: bool = True,
    ) -> None:
        if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InvalidArgument(
                f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY:,}, "
                f"not {concurrency!r}"
            )
        self._app = app
        self._hooks = app._setup.hooks
        self._concurrency = concurrency
        self._until_empty = until_empty
        self._resources = _names("resources", resources)
        self._task_names = _names("tasks", tasks)
        self._grace = _seconds(grace)
        self._processes = processes
        self._host = host
        self._address = address or os.environ.get("COORDINATOR_ADDRESS")
        self._release = os.environ.get("COORDINATOR_RELEASE") if release is None else release
        self._handle_signals = handle_signals

        self._fills_host = False  # its concurrency follows its host's slots
        self._started = False
        self._stop_by: float | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: WorkerCalls | None = None
        self._exchange: Exchange | None = None
        self._shutdown_hooks_due = False
        self._invocation: Invocation | None = None  # only where the process is the worker's alone
        self._replacing: asyncio.Task[None] | None = None

    def run(self) -> None:
        """Work, on an event loop of its own in this thread, until stopped."""
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise ConfigurationError(
                "this thread runs an event loop: use `await coordinator.worker().arun()`"
            )
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            main = loop.create_task(self.arun())
            while not main.done():
                try:
                    loop.run_until_complete(main)
                except (SystemExit, KeyboardInterrupt) as error:
                    # asyncio lets these out of the loop from any task that a handler started.
                    # The handler sees the exception too, and its job alone fails.
                    if isinstance(error, KeyboardInterrupt) and not self._owns_signals:
                        self.stop(0)
            main.result()

    async def arun(self) -> None:
        """Work on the running loop until stopped. Cancelling this is `stop(grace=0)`."""
        if importing.is_set():
            raise ConfigurationError(
                "a child process started a worker while it imported the program: "
                'put the call under `if __name__ == "__main__":`'
            )
        if self._started:
            raise ConfigurationError("a worker runs once: make another")
        self._started = True
        self._loop = asyncio.get_running_loop()
        executor = Executor(self._tasks(), self._hooks, self._processes, self._address)
        _running.add(self)
        try:
            with contextlib.ExitStack() as stack:
                if self._owns_signals:
                    stack.enter_context(watching_stop_signals(self._stop_on_signals))
                await self._hooks.start()
                self._shutdown_hooks_due = True
                await self._work(executor)
        finally:
            _running.discard(self)
            await executor.close()
            await self._run_shutdown_hooks()

    def stop(self, grace: float | timedelta | None = None) -> None:
        """Take no more jobs, and stop those that still run after `grace` seconds.

        Returns at once, and is safe from any thread or handler. A later call can only shorten
        the wait.
        """
        stop_by = time.monotonic() + (self._grace if grace is None else _seconds(grace))
        if self._stop_by is None or stop_by < self._stop_by:
            self._stop_by = stop_by
            if self._loop:
                with contextlib.suppress(RuntimeError):  # it has ended, and its loop is closed
                    self._loop.call_soon_threadsafe(self._drain)

    @property
    def _owns_signals(self) -> bool:
        return self._handle_signals and threading.current_thread() is threading.main_thread()

    def _drain(self) -> None:
        if self._exchange and self._loop and self._stop_by is not None:
            grace = max(self._stop_by - time.monotonic(), 0)
            log.info("stopping: running jobs have %.0f s to finish", grace)
            self._exchange.drain(grace)
            if grace < math.inf:
                self._loop.call_later(grace, self._exchange.stop_handlers)

    async def _work(self, executor: Executor) -> None:
        core = self._app._core
        tasks = executor.tasks.values()
        resources = self._resources or sorted({"default", *(task.resource for task in tasks)})
        registration = {
            "owner": core.new_owner(),
            "resources": resources,
            "tasks": {name: task._declaration for name, task in executor.by_any_name.items()},
            "host": self._host or core.host,
            "lease_ttl": f"{core.lease_ttl:f} seconds",
            "options": options_json({"release": self._release}),
        }
        await core.adrive(self._app._set_crons(executor.tasks))
        with contextlib.closing(WorkerCalls(core, registration)) as self._calls:
            await self._calls.register()
            await (host := HostWatch(self._calls, self._on_slots)).look()
            log.info(
                "worker %s runs up to %d jobs of %s on %s",
                *(self._calls.owner, self._concurrency),
                *(", ".join(executor.tasks), ", ".join(resources)),
            )
            self._exchange = Exchange(
                core, self._calls, executor, self._concurrency, self._until_empty
            )
            if self._invocation:
                self._invocation.keep_present_children()
                executor.on_stuck = self._on_stuck
            self._drain()  # `stop` may have come first
            watching = asyncio.create_task(host.run())
            working = asyncio.create_task(self._exchange.run())
            try:
                await asyncio.shield(working)
            except asyncio.CancelledError:
                self.stop(0)
                await working
                raise
            finally:
                watching.cancel()
        log.info("worker %s stopped", self._calls.owner)

    def _on_slots(self, count: int) -> None:
        if self._fills_host:
            self._concurrency = min(max(count, DEFAULT_CONCURRENCY), MAX_CONCURRENCY)
            if self._exchange:
                self._exchange.resize(self._concurrency)

    def _on_stuck(self) -> None:
        if self._exchange and (self._replacing is None or self._replacing.done()):
            self._replacing = asyncio.create_task(self._replace_process(self._exchange))

    async def _replace_process(self, exchange: Exchange) -> None:
        log.warning("taking no more jobs: once the others have ended, this process is replaced")
        exchange.pause(True)
        while all(counts := exchange.stuck()):  # noqa: ASYNC110 (rare, and cheaper than being told)
            await asyncio.sleep(_POLL_SECONDS)
        if counts[0]:
            log.warning("replacing this process, to end a thread that does not stop")
            threading.Thread(target=self._force_exit, kwargs={"hook_seconds": 5}).start()
        else:
            log.info("the thread has ended after all: taking jobs again")
            exchange.pause(False)

    def _stop_on_signals(self, signals: Signals) -> None:
        """Drain on the first, stop at once on the second, and end in any case."""
        if (number := signals.get()) is None:
            return
        self.stop()
        log.info("received %s; another stops running jobs at once", signal.Signals(number).name)
        deadline = time.monotonic() + self._grace + UNWIND_SECONDS
        while (left := exit_deadline(deadline) - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                if signals.get(timeout=min(left, threading.TIMEOUT_MAX)) is None:
                    return
                self.stop(0)
                deadline = min(deadline, time.monotonic() + _HURRIED_UNWIND_SECONDS)
        log.warning("the worker did not stop in time: ending its process")
        self._force_exit(hook_seconds=1)

    def _force_exit(self, hook_seconds: float) -> NoReturn:
        """Call it from a thread of its own, since a handler or a hook may be blocking the loop."""
        try:
            if (calls := self._calls) and self._exchange and self._loop:
                hooks = asyncio.run_coroutine_threadsafe(self._run_shutdown_hooks(), self._loop)
                concurrent.futures.wait([hooks], hook_seconds)
                transport = self._app._core.transport
                client = {
                    "dsn": transport.dsn,
                    "token": transport.token,
                    "schema": transport.schema,
                }
                last = [client, calls.registration, calls.seen, self._exchange.last_reports()]
                restart = self._invocation is not None and self._stop_by is None
                force_exit(give_back, last, self._invocation, restart=restart)
        except Exception:
            log.exception("the jobs could not be given back, and will be recovered")
        os._exit(1)

    async def _run_shutdown_hooks(self) -> None:
        if self._shutdown_hooks_due:
            self._shutdown_hooks_due = False
            await self._hooks.shut_down()

    def _tasks(self) -> list[Task[..., Any]]:
        declared = self._app.tasks
        if not declared:
            raise ConfigurationError("there is no task to run: declare one with @coordinator.task")
        for name in self._task_names or ():
            if name not in declared:
                raise InvalidArgument(f"unknown task {name!r}; declared: {', '.join(declared)}")
        return [declared[name] for name in self._task_names or declared]


def workers_of(app: App) -> list[Worker]:
    """Those that run in this process."""
    return [worker for worker in _running.copy() if worker._app is app]


def _names(argument: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if not (listed := [names] if isinstance(names, str) else list(dict.fromkeys(names))):
        raise InvalidArgument(f"{argument} is empty, so the worker could run nothing")
    return listed


def _seconds(grace: float | timedelta) -> float:
    if (length := seconds("grace", grace)) < 0:
        raise InvalidArgument(f"grace must be at least 0 seconds, not {grace!r}")
    return length
