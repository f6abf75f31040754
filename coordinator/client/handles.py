"""Handles on jobs. A handle is only an id: any process can make one, and dropping it is free."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar, Unpack, overload

from coordinator.client import jobs, results
from coordinator.client.core import Core
from coordinator.client.features import commands
from coordinator.client.options import Changes, Duration
from coordinator.client.results import Reader
from coordinator.errors import CoordinatorError, InvalidArgument
from coordinator.records import Admission, CallOutcome, Explanation, LogChunk

R = TypeVar("R")


class BaseJob:
    __slots__ = ("_core", "_read", "id")

    def __init__(self, core: Core, id: int, read: Reader | None = None) -> None:
        self._core = core
        self._read = read
        self.id = id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BaseJob) and (self._core, self.id) == (other._core, other.id)

    def __hash__(self) -> int:
        return hash(self.id)


class Job(BaseJob, Generic[R]):
    """A job, by its `id`."""

    __slots__ = ()

    def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job and return its result.

        Raises JobFailed if it ends otherwise, or TimeoutError, after which the job goes on.
        """
        value: R = self._core.drive(results.result(self._core, self.id, timeout, self._read))
        return value

    def wait(self, timeout: Duration | None = None) -> Admission:
        """Wait for the job to end for good, however it does, and return its outcome."""
        return self._core.drive(results.outcome(self._core, self.id, timeout))

    def status(self) -> Admission:
        """Where the job stands now."""
        return self._core.drive(jobs.inspect(self._core, self.id))

    def why(self) -> Explanation:
        """What holds the job back."""
        return self._core.drive(jobs.why(self._core, self.id))

    def logs(
        self, *, follow: bool = False, attempt: int | None = None, rank: int | None = None
    ) -> Iterator[LogChunk]:
        """Yield what the job has printed, in all attempts unless one is named.

        With `follow`, wait for more until the job, or that attempt, has ended.
        """
        return self._core.iterate(commands.logs(self.id, follow, attempt, rank))

    def cancel(self) -> CallOutcome:
        """Cancel the job, or tell it to stop if it runs."""
        return self._core.drive(jobs.cancel(self._core, self.id))

    def retry(self) -> CallOutcome:
        """Run the job again, if it failed or was interrupted or cancelled."""
        return self._core.drive(jobs.retry(self._core, self.id))

    def update(self, **changes: Unpack[Changes]) -> CallOutcome:
        """Change the job's priority, time limit or start time, if it waits."""
        return self._core.drive(jobs.update(self._core, self.id, **changes))


class AsyncJob(BaseJob, Generic[R]):
    """A `Job` for async callers."""

    __slots__ = ()

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job and return its result.

        Raises JobFailed if it ends otherwise, or TimeoutError, after which the job goes on.
        """
        value: R = await self._core.adrive(results.result(self._core, self.id, timeout, self._read))
        return value

    async def wait(self, timeout: Duration | None = None) -> Admission:
        """Wait for the job to end for good, however it does, and return its outcome."""
        return await self._core.adrive(results.outcome(self._core, self.id, timeout))

    async def status(self) -> Admission:
        """Where the job stands now."""
        return await self._core.adrive(jobs.inspect(self._core, self.id))

    async def why(self) -> Explanation:
        """What holds the job back."""
        return await self._core.adrive(jobs.why(self._core, self.id))

    def logs(
        self, *, follow: bool = False, attempt: int | None = None, rank: int | None = None
    ) -> AsyncIterator[LogChunk]:
        """Yield what the job has printed, in all attempts unless one is named.

        With `follow`, wait for more until the job, or that attempt, has ended.
        """
        return self._core.aiterate(commands.logs(self.id, follow, attempt, rank))

    async def cancel(self) -> CallOutcome:
        """Cancel the job, or tell it to stop if it runs."""
        return await self._core.adrive(jobs.cancel(self._core, self.id))

    async def retry(self) -> CallOutcome:
        """Run the job again, if it failed or was interrupted or cancelled."""
        return await self._core.adrive(jobs.retry(self._core, self.id))

    async def update(self, **changes: Unpack[Changes]) -> CallOutcome:
        """Change the job's priority, time limit or start time, if it waits."""
        return await self._core.adrive(jobs.update(self._core, self.id, **changes))


J = TypeVar("J", bound=BaseJob)


class _BaseJobs(Sequence[J]):
    """Keeps ids, and makes a handle only when one is asked for."""

    _handle: ClassVar[type[Any]]

    def __init__(self, core: Core, ids: list[int], read: Reader | None = None) -> None:
        self._core = core
        self._read = ids.read if isinstance(ids, _Ids) else read
        self.ids = ids

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,}>"

    def __len__(self) -> int:
        return len(self.ids)

    @overload
    def __getitem__(self, index: int) -> J: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> J | Self:
        if isinstance(index, slice):
            return type(self)(self._core, self.ids[index], self._read)
        handle: J = self._handle(self._core, self.ids[index], self._read)
        return handle


class Jobs(_BaseJobs[Job[R]]):
    """A sequence of jobs that can be waited for together. `ids` has their ids."""

    _handle = Job

    @overload
    def results(
        self, timeout: Duration | None = None, *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    def results(
        self, timeout: Duration | None = None, *, return_exceptions: bool
    ) -> list[R | CoordinatorError]: ...
    def results(
        self, timeout: Duration | None = None, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Wait for all, and return their results in order.

        The first failure is raised at once, or with `return_exceptions` takes its result's place.
        """
        plan = results.results(self._core, self.ids, timeout, return_exceptions, self._read)
        return self._core.drive(plan)

    def as_completed(self, timeout: Duration | None = None) -> Iterator[Admission]:
        """Yield each job's outcome (`id`, `state`, `result`, `error`) as it ends for good."""
        return self._core.iterate(results.as_ended(self._core, self.ids, timeout))


class AsyncJobs(_BaseJobs[AsyncJob[R]]):
    """`Jobs` for async callers."""

    _handle = AsyncJob

    @overload
    async def results(
        self, timeout: Duration | None = None, *, return_exceptions: Literal[False] = False
    ) -> list[R]: ...
    @overload
    async def results(
        self, timeout: Duration | None = None, *, return_exceptions: bool
    ) -> list[R | CoordinatorError]: ...
    async def results(
        self, timeout: Duration | None = None, *, return_exceptions: bool = False
    ) -> list[Any]:
        """Wait for all, and return their results in order.

        The first failure is raised at once, or with `return_exceptions` takes its result's place.
        """
        plan = results.results(self._core, self.ids, timeout, return_exceptions, self._read)
        return await self._core.adrive(plan)

    def as_completed(self, timeout: Duration | None = None) -> AsyncIterator[Admission]:
        """Yield each job's outcome (`id`, `state`, `result`, `error`) as it ends for good."""
        return self._core.aiterate(results.as_ended(self._core, self.ids, timeout))


def id_of(job: int | BaseJob) -> int:
    """Accepts an id as it comes from a URL or a command line, too."""
    try:
        return job.id if isinstance(job, BaseJob) else int(str(job))
    except ValueError:
        raise InvalidArgument(f"a job's id is a whole number, not {job!r}") from None


def ids_of(jobs: Iterable[int | BaseJob]) -> list[int]:
    return _Ids(list(jobs))


class _Ids(list[int]):
    """Ids that keep the result types of the handles from which they came."""

    def __init__(self, jobs: list[int | BaseJob]) -> None:
        super().__init__(map(id_of, jobs))
        self._readers = {job.id: job._read for job in jobs if isinstance(job, BaseJob)}

    def read(self, id: int, stored: Any) -> Any:
        return read(id, stored) if (read := self._readers.get(id)) else stored
