"""The part of a coordinator with which a program declares its tasks, schedules and hooks."""

import functools
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from coordinator.client.features.schedules import ScheduleOptions, set_schedule
from coordinator.client.methods import HasCore
from coordinator.client.options import TaskOptions
from coordinator.client.plans import Plan
from coordinator.errors import InvalidArgument
from coordinator.worker.job.outcomes import Outcome
from coordinator.worker.job.running import RunningJob
from coordinator.worker.tasks.retry_on import RetryOn, checked_retry_on
from coordinator.worker.tasks.setup import Setup
from coordinator.worker.tasks.task import Task

P = ParamSpec("P")
R = TypeVar("R")
LifecycleHook = TypeVar("LifecycleHook", bound=Callable[[], object])
BeforeHook = TypeVar("BeforeHook", bound=Callable[[RunningJob], object])
AfterHook = TypeVar("AfterHook", bound=Callable[[RunningJob, Outcome], object])
AnyTask = TypeVar("AnyTask", bound=Callable[..., Any])


class App(HasCore):
    @functools.cached_property
    def _setup(self) -> Setup:
        return Setup(self._core)

    @functools.cached_property
    def _tasks(self) -> dict[str, Task[..., Any]]:
        return {}

    @functools.cached_property
    def _crons(self) -> dict[str, tuple[str, Any, Mapping[str, Any], Mapping[str, Any]]]:
        return {}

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
        retry_on: RetryOn = None,
        aliases: Iterable[str] = (),
        **options: Unpack[TaskOptions],
    ) -> Task[P, R]: ...

    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        process: bool | None = None,
        retry_on: RetryOn = None,
        aliases: Iterable[str] = (),
        **options: Unpack[TaskOptions],
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        process: bool | None = None,
        retry_on: RetryOn = None,
        aliases: Iterable[str] = (),
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Declare a plain or async function as a task.

        `process=True` runs it in a child process, and `False` never does. With `retry_on`, any
        other exception fails a job for good. `aliases` are its earlier names, whose jobs it runs
        too. `options` are the defaults of its jobs.
        """
        kinds = checked_retry_on(retry_on)

        def declare(function: Callable[..., Any]) -> Task[..., Any]:
            task = Task(
                self._setup,
                function,
                name=name,
                process=process,
                retry_on=kinds,
                aliases=aliases,
                options=options,
            )
            for earlier in self._tasks.values():
                # The same definition may run again: in a notebook, or when its module is reloaded.
                again = (earlier.name, _origin(earlier)) == (task.name, _origin(task))
                if not again and (taken := set(task._names).intersection(earlier._names)):
                    raise InvalidArgument(
                        f"task {min(taken)!r} is already declared by {_origin(earlier)}: "
                        "give one of them another name="
                    )
            self._tasks[task.name] = task
            return task

        return declare if function is None else declare(function)

    def on_startup(self, hook: LifecycleHook) -> LifecycleHook:
        """Call `hook()` before a worker takes jobs. If it raises, the worker does not start."""
        self._setup.hooks.startup.append(hook)
        return hook

    def on_child_startup(self, hook: LifecycleHook) -> LifecycleHook:
        """Call `hook()` in each child process, before its first job."""
        self._setup.hooks.child_startup.append(hook)
        return hook

    def on_shutdown(self, hook: LifecycleHook) -> LifecycleHook:
        """Call `hook()` once a worker has stopped."""
        self._setup.hooks.shutdown.append(hook)
        return hook

    def before_job(self, hook: BeforeHook) -> BeforeHook:
        """Call `hook(job)` before each handler. If it raises, that is the attempt's outcome."""
        self._setup.hooks.before_job.append(hook)
        return hook

    def after_job(self, hook: AfterHook) -> AfterHook:
        """Call `hook(job, outcome)` after each handler, before the outcome is stored."""
        self._setup.hooks.after_job.append(hook)
        return hook

    def cron(
        self,
        line: str,
        args: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Callable[[AnyTask], AnyTask]:
        """Put this above `@task`, and each worker of the task sets the schedule as it starts.

        `name` is the schedule's, and defaults to the task's.
        """

        def declare(task: Any) -> Any:
            if getattr(task, "_setup", None) is not self._setup:
                raise InvalidArgument("@cron goes above @task, and both of the same coordinator")
            earlier = self._crons.get(schedule := name or task.name)
            # A new task of the same name is the same definition run again, as in a notebook.
            if earlier and (earlier[1] is task or earlier[1].name != task.name):
                raise InvalidArgument(f"schedule {schedule!r} is declared twice: give one a name=")
            self._crons[schedule] = (line, task, args or {}, options)
            return task

        return declare

    def _set_crons(self, tasks: Mapping[str, Any]) -> Plan[None]:
        for name, (line, task, args, options) in self._crons.items():
            if task.name in tasks:
                try:
                    own = task._with_aliases if name == task.name else task._options
                    checked, all_options = task._arguments.dump(args), {**own, **options}
                    yield from set_schedule(
                        self._core, name, line, task.name, checked, **all_options
                    )
                except InvalidArgument as error:
                    raise type(error)(f"schedule {name!r}: {error}") from None


def _origin(task: Task[..., Any]) -> str:
    return f"{task.function.__module__}.{getattr(task.function, '__qualname__', task.function)}"
