"""A worker from start to stop."""

import asyncio
import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypedDict

from coordinator.client.options import options_json
from coordinator.errors import ConfigurationError, InvalidArgument
from coordinator.worker.exchange import Exchange
from coordinator.worker.execution import Executor
from coordinator.worker.forced_end import Restart, end_process
from coordinator.worker.link import Link
from coordinator.worker.loading import importing
from coordinator.worker.signals import stopping_on_signals
from coordinator.worker.tasks import Task

if TYPE_CHECKING:
    from coordinator.worker.mixins import TaskHost

logger = logging.getLogger("coordinator.worker")

DEFAULT_CONCURRENCY = 8
MAX_CONCURRENCY = 100_000

_LOOK_SECONDS = 0.1
_HOOK_SECONDS = 5.0  # before a replacement


class WorkOptions(TypedDict, total=False):
    """The keyword arguments of `work`, as `Worker` takes them."""

    until_empty: bool
    resources: Sequence[str] | None
    tasks: Sequence[str] | None
    grace: float | timedelta
    processes: bool
    host: str | None
    release: str | None
    handle_signals: bool


class Worker:
    """Runs a coordinator's tasks, once. Made by `Coordinator.worker`."""

    def __init__(
        self,
        coordinator: "TaskHost",
        concurrency: int = DEFAULT_CONCURRENCY,
        *,
        until_empty: bool = False,
        resources: Sequence[str] | None = None,
        tasks: Sequence[str] | None = None,
        grace: float | timedelta = 25,
        processes: bool = False,
        host: str | None = None,
        release: str | None = None,
        handle_signals: bool = True,
    ) -> None:
        if type(concurrency) is not int or not 1 <= concurrency <= MAX_CONCURRENCY:
            raise InvalidArgument(
                f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY:,}, "
                f"not {concurrency!r}"
            )
        self._coordinator = coordinator
        self._concurrency = concurrency
        self._until_empty = until_empty
        self._resources = _names("resources", resources)
        self._task_names = _names("tasks", tasks)
        self._grace = _seconds(grace)
        self._processes = processes
        self._host = host
        self._release = os.environ.get("COORDINATOR_RELEASE") if release is None else release
        self._handle_signals = handle_signals

        self._started = False
        self._stop_by: float | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._link: Link | None = None
        self._exchange: Exchange | None = None
        self._shutdown_hooks_due = False
        self._restart: Restart | None = None  # only where the process is the worker's alone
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
        executor = Executor(self._tasks(), self._coordinator._hooks, self._processes)
        self._coordinator._workers.add(self)
        try:
            with stopping_on_signals(self) if self._owns_signals else contextlib.nullcontext():
                await self._coordinator._hooks.start()
                self._shutdown_hooks_due = True
                await self._work(executor)
        finally:
            self._coordinator._workers.discard(self)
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
            logger.info("stopping: running jobs have %.0f s to finish", grace)
            self._exchange.drain(grace)
            if grace < math.inf:
                self._loop.call_later(grace, self._exchange.stop_handlers)

    async def _work(self, executor: Executor) -> None:
        core = self._coordinator._core
        tasks = executor.tasks.values()
        resources = self._resources or sorted({"default", *(task.resource for task in tasks)})
        registration = {
            "owner": core.new_owner(),
            "resources": resources,
            "tasks": {task.name: task._declaration for task in tasks},
            "host": self._host or core.host,
            "lease_ttl": f"{core.lease_ttl:f} seconds",
            "options": options_json({"release": self._release}),
        }
        await core.adrive(self._coordinator._set_crons(executor.tasks))
        with contextlib.closing(Link(core, registration)) as self._link:
            await self._link.register()
            logger.info(
                "worker %s runs up to %d jobs of %s on %s",
                *(self._link.owner, self._concurrency),
                *(", ".join(executor.tasks), ", ".join(resources)),
            )
            self._exchange = Exchange(
                core, self._link, executor, self._concurrency, self._until_empty
            )
            if self._restart:
                self._restart.spare_present_children()
                executor.on_stuck = self._on_stuck
            self._drain()  # `stop` may have come first
            working = asyncio.create_task(self._exchange.run())
            try:
                await asyncio.shield(working)
            except asyncio.CancelledError:
                self.stop(0)
                await working
                raise
        logger.info("worker %s stopped", self._link.owner)

    def _on_stuck(self, _: object) -> None:
        if self._exchange and (self._replacing is None or self._replacing.done()):
            self._replacing = asyncio.create_task(self._replace_process(self._exchange))

    async def _replace_process(self, exchange: Exchange) -> None:
        logger.warning("taking no more jobs: once the others have ended, this process is replaced")
        exchange.pause(True)
        while all(counts := exchange.stuck()):  # noqa: ASYNC110 (rare, and cheaper than news)
            await asyncio.sleep(_LOOK_SECONDS)
        if counts[0]:
            logger.warning("replacing this process, to end a thread that does not stop")
            threading.Thread(target=end_process, args=(self, _HOOK_SECONDS)).start()
        else:
            logger.info("the thread has ended after all: taking jobs again")
            exchange.pause(False)

    async def _run_shutdown_hooks(self) -> None:
        if self._shutdown_hooks_due:
            self._shutdown_hooks_due = False
            await self._coordinator._hooks.shut_down()

    def _tasks(self) -> list[Task[..., Any]]:
        declared = self._coordinator.tasks
        if not declared:
            raise ConfigurationError("there is no task to run: declare one with @coordinator.task")
        for name in self._task_names or ():
            if name not in declared:
                raise InvalidArgument(f"unknown task {name!r}; declared: {', '.join(declared)}")
        return [declared[name] for name in self._task_names or declared]


def _names(argument: str, names: Sequence[str] | None) -> list[str] | None:
    if names is None:
        return None
    if not (listed := [names] if isinstance(names, str) else list(dict.fromkeys(names))):
        raise InvalidArgument(f"{argument} is empty, so the worker could run nothing")
    return listed


def _seconds(grace: float | timedelta) -> float:
    seconds = grace.total_seconds() if isinstance(grace, timedelta) else grace
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise InvalidArgument(f"grace must be at least 0 seconds, not {grace!r}")
    return seconds
