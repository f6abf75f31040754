"""A function declared as a task, and the typed ways to enqueue it."""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from coordinator.client import jobs
from coordinator.client.handles import AsyncJob, AsyncJobs, Job, Jobs, id_of
from coordinator.client.options import JobOptions, TaskOptions, options_json
from coordinator.db.jsontext import decode
from coordinator.errors import ConfigurationError, InvalidArgument
from coordinator.worker.tasks import on_failure
from coordinator.worker.tasks.retry_on import Kinds
from coordinator.worker.tasks.setup import Setup
from coordinator.worker.tasks.signatures import signature_of

if TYPE_CHECKING:
    from coordinator.worker.tasks.arguments import Arguments
    from coordinator.worker.tasks.result_types import ResultType

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Many = Iterable[Mapping[str, Any]]
Keys = Iterable[str | None] | None

# What a worker tells the kernel, for jobs that were enqueued by name without them.
_DECLARED = (
    *("max_attempts", "timeout", "stop_grace", "backoff", "max_backoff"),
    *("tree_budget", "max_tree_depth", "on_failure", "deploy_wait"),
)


class Task(Generic[P, R]):
    """A function that workers run as jobs. Calling it runs it here and now, as before."""

    _reports_failures = True
    _prints_failures = True  # in its job's output

    def __init__(
        self,
        setup: Setup,
        function: Callable[P, R],
        *,
        name: str | None,
        process: bool | None,
        retry_on: Kinds | None,
        aliases: Iterable[str],
        options: Mapping[str, Any],
    ) -> None:
        if not callable(function):
            raise InvalidArgument(f"a task is a function, not {function!r}; name one with name=")
        if not (name := name or getattr(function, "__name__", None)):
            raise InvalidArgument(f"{function!r} has no name of its own: give name=")
        _check_shape(name, function)
        _check_options(options, TaskOptions.__optional_keys__)
        _check_declared_keys(name, function, options)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.name: str = name
        self._setup = setup
        self._process = process
        self._retry_on = retry_on
        self._aliases = _checked_aliases(name, aliases)
        self._is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        self._options = dict(options)
        self._original = self

    @property
    def resource(self) -> str:
        return self._options.get("resource") or "default"

    @property
    def _names(self) -> list[str]:
        return [self.name, *self._aliases]

    def __repr__(self) -> str:
        return f"<task {self.name} on {self.resource}>"

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def options(self, *, conn: Any = None, **options: Unpack[JobOptions]) -> Self:
        """A copy of this task that enqueues with these options over the declared ones."""
        _check_options(options, JobOptions.__optional_keys__)
        changed = copy.copy(self)
        changed._options = {**self._options, **options}
        if conn is not None:
            changed._options["conn"] = conn
        return changed

    # The first of each pair is for an async function.
    @overload
    def enqueue(self: "Task[P, Awaitable[T]]", /, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    @overload
    def enqueue(self: "Task[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> Job[T]: ...
    def enqueue(self, /, *args: Any, **kwargs: Any) -> Job[Any]:
        """Check the arguments against the annotations, and enqueue one job."""
        core = self._setup.core
        return Job(core, core.drive(self._one(args, kwargs)), self._read)

    @overload
    async def aenqueue(
        self: "Task[P, Awaitable[T]]", /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncJob[T]: ...
    @overload
    async def aenqueue(self: "Task[P, T]", /, *args: P.args, **kwargs: P.kwargs) -> AsyncJob[T]: ...
    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> AsyncJob[Any]:
        core = self._setup.core
        return AsyncJob(core, await core.adrive(self._one(args, kwargs)), self._read)

    @overload
    def enqueue_many(
        self: "Task[P, Awaitable[T]]", arguments: Many, *, idempotency_keys: Keys = None
    ) -> Jobs[T]: ...
    @overload
    def enqueue_many(
        self: "Task[P, T]", arguments: Many, *, idempotency_keys: Keys = None
    ) -> Jobs[T]: ...
    def enqueue_many(self, arguments: Many, *, idempotency_keys: Keys = None) -> Jobs[Any]:
        """Enqueue a job for each mapping of parameter names to values."""
        core = self._setup.core
        return Jobs(core, core.drive(self._many(arguments, idempotency_keys)), self._read)

    @overload
    async def aenqueue_many(
        self: "Task[P, Awaitable[T]]", arguments: Many, *, idempotency_keys: Keys = None
    ) -> AsyncJobs[T]: ...
    @overload
    async def aenqueue_many(
        self: "Task[P, T]", arguments: Many, *, idempotency_keys: Keys = None
    ) -> AsyncJobs[T]: ...
    async def aenqueue_many(
        self, arguments: Many, *, idempotency_keys: Keys = None
    ) -> AsyncJobs[Any]:
        core = self._setup.core
        ids = await core.adrive(self._many(arguments, idempotency_keys))
        return AsyncJobs(core, ids, self._read)

    @overload
    def job(self: "Task[P, Awaitable[T]]", id: int) -> Job[T]: ...
    @overload
    def job(self: "Task[P, T]", id: int) -> Job[T]: ...
    def job(self, id: int) -> Job[Any]:
        """A handle on a job of this task, whose result has the task's type."""
        return Job(self._setup.core, id_of(id), self._read)

    @overload
    def ajob(self: "Task[P, Awaitable[T]]", id: int) -> AsyncJob[T]: ...
    @overload
    def ajob(self: "Task[P, T]", id: int) -> AsyncJob[T]: ...
    def ajob(self, id: int) -> AsyncJob[Any]:
        """`job` for async callers."""
        return AsyncJob(self._setup.core, id_of(id), self._read)

    def _one(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = self._arguments.by_name(args, kwargs) if args else kwargs
        checked: Any = self._arguments.dump(named)
        keyed = self._options.get("idempotency_key") is not None
        options = self._with_aliases if keyed else self._options
        return jobs.enqueue(self._setup.core, self.name, checked, **options)

    def _many(self, arguments: Many, keys: Keys) -> Any:
        if "idempotency_key" in self._options:
            raise InvalidArgument("one idempotency_key cannot name many jobs: use idempotency_keys")
        checked: Iterable[Any] = map(self._arguments.dump, arguments)
        return jobs.enqueue_many(
            self._setup.core,
            self.name,
            list(checked) if isinstance(arguments, Sequence) else checked,  # a list: all or none
            idempotency_keys=keys,
            **(self._options if keys is None else self._with_aliases),
        )

    @property
    def _with_aliases(self) -> dict[str, Any]:
        """Its options, for a call that may meet what was made under an earlier name."""
        return {**self._options, "aliases": self._aliases or None}

    @functools.cached_property
    def _arguments(self) -> "Arguments":
        # Built on first use: annotations may name later classes, and pydantic is slow to import.
        from coordinator.worker.tasks.arguments import Arguments

        if self._original is not self:
            return self._original._arguments
        return Arguments(self.name, self.function, signature_of(self.function))

    @functools.cached_property
    def _result(self) -> "ResultType":
        from coordinator.worker.tasks.result_types import returned_by

        return returned_by(self.function) if self._original is self else self._original._result

    def _read(self, id: int, stored: Any) -> Any:
        return self._result.load(stored, f"the result of job {id}")

    @property
    def _declaration(self) -> dict[str, Any]:
        declared = options_json({name: self._options.get(name) for name in _DECLARED})
        return decode(declared) if declared else {}

    def _as_on_failure(self) -> dict[str, Any]:
        options = dict(self._options)
        options.pop("resource", None)
        text = options_json(options)
        return {"task": self.name, "resource": self.resource, "options": decode(text or "{}")}


def _check_shape(name: str, function: Callable[..., Any]) -> None:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidArgument(f"task {name!r} is a generator, whose body a call would not run")
    for parameter in signature_of(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise InvalidArgument(
                f"task {name!r} cannot take {parameter.name!r} by position only: "
                "a job's arguments are stored by name"
            )


def _check_declared_keys(
    name: str, function: Callable[..., Any], options: Mapping[str, Any]
) -> None:
    """Taken as it is, a template would merge jobs that have nothing in common."""
    for option in ("serial_key", "unique_key"):
        key = options.get(option)
        fields = re.findall(r"\{(\w+)", key) if isinstance(key, str) else []
        if callable(key) or signature_of(function).parameters.keys() & fields:
            raise InvalidArgument(
                f"the {option} of task {name!r} is one text for all its jobs, and is not made from "
                f"their arguments: give each job its own with `.options({option}=...)`"
            )


def _checked_aliases(name: str, aliases: Iterable[str]) -> list[str]:
    many = isinstance(aliases, Iterable) and not isinstance(aliases, str)
    listed = list(aliases) if many else [aliases]
    names = [alias for alias in listed if isinstance(alias, str) and 0 < len(alias) <= 255]
    if len(names) < len(listed) or name in names:
        raise InvalidArgument(
            f"the aliases of task {name!r} are other names, of 1 to 255 characters, not {listed!r}"
        )
    return list(dict.fromkeys(names))


def _check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    """A misspelt option would otherwise pass unseen in a worker that never enqueues."""
    if unknown := options.keys() - known:
        if misplaced := unknown & {"name", "process", "retry_on", "aliases"}:
            raise InvalidArgument(f"{min(misplaced)} is the task's, and goes in `@co.task(...)`")
        if "idempotency_key" in unknown:
            raise InvalidArgument("idempotency_key is one job's, and goes in `task.options(...)`")
        if "time_limit" in unknown:
            raise InvalidArgument("time_limit is a ticket's: a job's time limit is its timeout")
        raise InvalidArgument(f"unknown option {min(unknown)!r}")
    if isinstance(handler := options.get("on_failure"), Task):
        check_on_failure(handler)
    elif not isinstance(handler, str | Mapping | None):
        raise InvalidArgument(f"on_failure takes a declared task or a task's name, not {handler!r}")


def check_on_failure(handler: Task[..., Any]) -> None:
    if "conn" in handler._options:
        raise InvalidArgument("an on_failure task takes no conn: the database enqueues it")
    on_failure.check_parameters(handler.name, signature_of(handler.function))
    with contextlib.suppress(ConfigurationError):  # a later class, which its worker will look up
        on_failure.check_annotation(handler.name, handler._arguments)
