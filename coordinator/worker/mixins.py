"""The worker's part of `Coordinator` and `AsyncCoordinator`."""

import functools
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from coordinator.client.options import BulkOptions
from coordinator.db.database import Database
from coordinator.errors import InvalidArgument
from coordinator.worker.cron import CronHost
from coordinator.worker.hooks import Hooks
from coordinator.worker.job import RunningJob
from coordinator.worker.lifecycle import DEFAULT_CONCURRENCY, Worker, WorkOptions
from coordinator.worker.outcomes import Outcome
from coordinator.worker.tasks import Task

P = ParamSpec("P")
R = TypeVar("R")
LifeHook = TypeVar("LifeHook", bound=Callable[[], object])
BeforeHook = TypeVar("BeforeHook", bound=Callable[[RunningJob], object])
AfterHook = TypeVar("AfterHook", bound=Callable[[RunningJob, Outcome], object])


class TaskHost(CronHost):
    _module: str | None = None  # where a command found it; otherwise the worker is `__main__`
    _logging: tuple[Callable[[Any], None], Any] | None = None  # how that command set logging up
    _sandbox: tuple[str, str] | None = None  # the DSN and schema that a test has pointed it at

    @functools.cached_property
    def _tasks(self) -> dict[str, Task[..., Any]]:
        return {}

    @functools.cached_property
    def _hooks(self) -> Hooks:
        return Hooks()

    @functools.cached_property
    def _workers(self) -> set[Worker]:
        return set()

    def _enter_sandbox(self, dsn: str, schema: str) -> None:
        self._sandbox = dsn, schema
        self._core.transport = Database(dsn, schema, None, patience=30, silence=15)
        self._core.close()

    @property
    def tasks(self) -> Mapping[str, Task[..., Any]]:
        """The declared tasks, by name."""
        return MappingProxyType(self._tasks)

    @overload
    def task(
        self,
        function: Callable[P, R],
        /,
        *,
        name: str | None = None,
        process: bool | None = None,
        **options: Unpack[BulkOptions],
    ) -> Task[P, R]: ...

    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        process: bool | None = None,
        **options: Unpack[BulkOptions],
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        process: bool | None = None,
        **options: Unpack[BulkOptions],
    ) -> Any:
        """Declare a plain or async function as a task.

        `process=True` runs it in a child process, and `False` never does. `options` are the
        defaults of its jobs.
        """

        def declare(function: Callable[..., Any]) -> Task[..., Any]:
            task = Task(self, function, name=name, process=process, options=options)
            # The same definition may run again: in a notebook, or when its module is reloaded.
            if (earlier := self._tasks.get(task.name)) and _origin(earlier) != _origin(task):
                raise InvalidArgument(
                    f"task {task.name!r} is already declared by {_origin(earlier)}: "
                    "give one of them another name="
                )
            self._tasks[task.name] = task
            return task

        return declare if function is None else declare(function)

    def on_startup(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` before a worker takes jobs. If it raises, the worker does not start."""
        self._hooks.startup.append(hook)
        return hook

    def on_child_startup(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` in each child process, before its first job."""
        self._hooks.child_startup.append(hook)
        return hook

    def on_shutdown(self, hook: LifeHook) -> LifeHook:
        """Call `hook()` once a worker has stopped."""
        self._hooks.shutdown.append(hook)
        return hook

    def before_job(self, hook: BeforeHook) -> BeforeHook:
        """Call `hook(job)` before each handler. If it raises, that is the attempt's outcome."""
        self._hooks.before_job.append(hook)
        return hook

    def after_job(self, hook: AfterHook) -> AfterHook:
        """Call `hook(job, outcome)` after each handler, before the outcome is stored."""
        self._hooks.after_job.append(hook)
        return hook

    def worker(
        self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]
    ) -> Worker:
        """A worker that has not started: `run` or `arun` it, and `stop` it."""
        return Worker(self, concurrency, **options)

    def stop_work(self, grace: float | timedelta | None = None) -> None:
        """`Worker.stop` for every worker of this coordinator that runs in this process."""
        for worker in list(self._workers):
            worker.stop(grace)


class WorkMixin(TaskHost):
    def work(self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]) -> None:
        """Run jobs of the declared tasks, up to `concurrency` at once, until stopped."""
        self.worker(concurrency, **options).run()


class AsyncWorkMixin(TaskHost):
    async def work(
        self, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]
    ) -> None:
        """Run jobs of the declared tasks, up to `concurrency` at once, until stopped."""
        await self.worker(concurrency, **options).arun()


def _origin(task: Task[..., Any]) -> str:
    return f"{task.function.__module__}.{getattr(task.function, '__qualname__', task.function)}"
