"""A function declared as a task, and the typed ways to enqueue it."""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack

from coordinator.client import jobs
from coordinator.client.handles import AsyncJob, AsyncJobs, Job, Jobs
from coordinator.client.options import BulkOptions, JobOptions
from coordinator.errors import InvalidArgument
from coordinator.worker.tasks.setup import Setup

if TYPE_CHECKING:
    from coordinator.worker.tasks.arguments import Arguments

P = ParamSpec("P")
R = TypeVar("R", covariant=True)

# What a worker tells the kernel, for jobs that were enqueued by name without them.
_DECLARED = (
    *("max_attempts", "timeout", "stop_grace", "backoff", "max_backoff"),
    *("tree_budget", "max_tree_depth"),
)


class Task(Generic[P, R]):
    """A function that workers run as jobs. Calling it runs it here and now, as before."""

    def __init__(
        self,
        setup: Setup,
        function: Callable[P, R],
        *,
        name: str | None,
        process: bool | None,
        options: Mapping[str, Any],
    ) -> None:
        if not callable(function):
            raise InvalidArgument(f"a task is a function, not {function!r}; name one with name=")
        if not (name := name or getattr(function, "__name__", None)):
            raise InvalidArgument(f"{function!r} has no name of its own: give name=")
        _check_shape(name, function)
        _check_names(options, BulkOptions.__optional_keys__)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = name
        self._setup = setup
        self._process = process
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        self._options = dict(options)
        self._original = self

    @property
    def resource(self) -> str:
        return self._options.get("resource") or "default"

    def __repr__(self) -> str:
        return f"<task {self.name} on {self.resource}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def options(self, *, conn: Any = None, **options: Unpack[JobOptions]) -> Self:
        """A copy of this task that enqueues with these options over the declared ones."""
        _check_names(options, JobOptions.__optional_keys__)
        changed = copy.copy(self)
        changed._options = {**self._options, **options}
        if conn is not None:
            changed._options["conn"] = conn
        return changed

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[Any]:
        """Check the arguments against the annotations, and enqueue one job."""
        core = self._setup.core
        return Job(core, core.drive(self._one(args, kwargs)))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncJob[Any]:
        core = self._setup.core
        return AsyncJob(core, await core.adrive(self._one(args, kwargs)))

    def enqueue_many(
        self,
        arguments: Iterable[Mapping[str, Any]],
        *,
        idempotency_keys: Iterable[str | None] | None = None,
    ) -> Jobs[Any]:
        """Enqueue a job for each mapping of parameter names to values."""
        core = self._setup.core
        return Jobs(core, core.drive(self._many(arguments, idempotency_keys)))

    async def aenqueue_many(
        self,
        arguments: Iterable[Mapping[str, Any]],
        *,
        idempotency_keys: Iterable[str | None] | None = None,
    ) -> AsyncJobs[Any]:
        core = self._setup.core
        return AsyncJobs(core, await core.adrive(self._many(arguments, idempotency_keys)))

    def _one(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = self._arguments.by_name(args, kwargs) if args else kwargs
        checked: Any = self._arguments.dump(named)
        return jobs.enqueue(self._setup.core, self.name, checked, **self._options)

    def _many(
        self, arguments: Iterable[Mapping[str, Any]], keys: Iterable[str | None] | None
    ) -> Any:
        if "idempotency_key" in self._options:
            raise InvalidArgument("one idempotency_key cannot name many jobs: use idempotency_keys")
        checked: Iterable[Any] = map(self._arguments.dump, arguments)
        return jobs.enqueue_many(
            self._setup.core,
            self.name,
            list(checked) if isinstance(arguments, Sequence) else checked,  # a list: all or none
            idempotency_keys=keys,
            **self._options,
        )

    @functools.cached_property
    def _arguments(self) -> "Arguments":
        # Built on first use: annotations may name later classes, and pydantic is slow to import.
        from coordinator.worker.tasks.arguments import Arguments

        if self._original is not self:
            return self._original._arguments
        return Arguments(self.name, self.function, _signature_of(self.function))

    @property
    def _declaration(self) -> dict[str, Any]:
        return {
            name: value.total_seconds() if isinstance(value, timedelta) else value
            for name in _DECLARED
            if (value := self._options.get(name)) is not None
        }


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # where an annotation may name what is not defined yet
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)


def _check_shape(name: str, function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgument(f"task {name!r} is a generator, whose body a call would not run")
    for parameter in _signature_of(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise InvalidArgument(
                f"task {name!r} cannot take {parameter.name!r} by position only: "
                "a job's arguments are stored by name"
            )


def _check_names(options: Mapping[str, Any], known: frozenset[str]) -> None:
    """A misspelt option would otherwise pass unseen in a worker that never enqueues."""
    if unknown := options.keys() - known:
        raise InvalidArgument(f"unknown option {min(unknown)!r}")
