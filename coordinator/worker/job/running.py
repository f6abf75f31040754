"""The job as its handler sees it. The work is done by its attempt, its steps and its tree."""

from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar, Unpack, cast, overload

from coordinator.client.features import attempt_tokens
from coordinator.client.features.attempt_tokens import Authority
from coordinator.client.features.permit_methods import BothPermitMethods
from coordinator.client.features.permits import Holder
from coordinator.client.leases import add_usage
from coordinator.client.options import BulkOptions, Duration
from coordinator.client.plans import Plan
from coordinator.db.waiting import Flag
from coordinator.worker.job import attempt_calls
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.children import Child, Children, gather
from coordinator.worker.job.journal import Journal
from coordinator.worker.job.signals import Signals
from coordinator.worker.job.spawning import Result, Returning, Spawner
from coordinator.worker.job.steps import StepMethods
from coordinator.worker.job.tree import Tree

T = TypeVar("T")
Arguments = Mapping[str, Any]


class RunningJob(BothPermitMethods, StepMethods):
    """One attempt of a job, while it runs."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __repr__(self) -> str:
        return f"<job {self.id} ({self.task}), attempt {self.attempt}>"

    @property
    def id(self) -> int:
        """The job's id, which all members of a gang share."""
        return self._attempt.job_id

    @property
    def task(self) -> str:
        return str(self._attempt.grant["task"])

    @property
    def args(self) -> Mapping[str, Any]:
        """The arguments as they are stored, before validation."""
        return self._attempt.grant["args"] or {}

    @property
    def attempt(self) -> int:
        """1 for the first."""
        return int(self._attempt.grant["attempt"])

    @property
    def token(self) -> int:
        """The fencing token: higher than that of any earlier lease on the resource."""
        return self._attempt.token

    @property
    def resource(self) -> str:
        return str(self._attempt.grant["resource"])

    @property
    def tenant(self) -> str | None:
        return self._attempt.grant.get("tenant")

    @property
    def slots(self) -> tuple[int, ...]:
        """The slot numbers held; none on an unlimited resource."""
        return tuple(self._attempt.grant.get("slots") or ())

    @property
    def slot(self) -> int | None:
        """The lowest of `slots`."""
        return min(self.slots, default=None)

    @property
    def devices(self) -> tuple[int, ...]:
        """The devices that `slots` lie on. Without `slots_per_device`, each slot is one."""
        return tuple(self._attempt.options.get("device_indexes") or self.slots)

    @property
    def rank(self) -> int:
        """This member's place in its gang, from 0. 0 in any other job."""
        return int(self._attempt.options.get("gang", {}).get("rank", 0))

    @property
    def peers(self) -> tuple[str, ...]:
        """The hosts of its gang by rank, this one too. Empty in any other job."""
        return tuple(self._attempt.options.get("gang", {}).get("peers", ()))

    @property
    def meeting_place(self) -> tuple[str, int] | None:
        """In a gang: the address of rank 0, and a free port for it to listen on."""
        return self._attempt.grant.get("meeting_place")

    @property
    def also(self) -> Mapping[str, tuple[int, ...]]:
        """The slots held on further resources."""
        also = self._attempt.grant.get("also") or {}
        return {resource: tuple(slots or ()) for resource, slots in also.items()}

    @property
    def parent(self) -> int | None:
        """The id of the job that spawned this one."""
        return self._attempt.options.get("parent")

    @property
    def root(self) -> int:
        """The id of the job at the top of the tree, which may be this one."""
        return int(self._attempt.options.get("root", self.id))

    @property
    def depth(self) -> int:
        """0 for a root."""
        return int(self._attempt.options.get("depth", 0))

    @property
    def scheduled_for(self) -> datetime | None:
        """The time that a schedule enqueued this job for, in UTC, however late it runs."""
        metadata = self._attempt.options.get("metadata") or {}
        if "schedule" in metadata and "scheduled_for" in metadata:
            return datetime.fromisoformat(metadata["scheduled_for"])
        return None

    @property
    def stopping(self) -> bool:
        """Whether the handler should give up. `stop_reason` says why."""
        self._attempt.watches_stop = True
        return self._attempt.stopping()

    @property
    def stop_reason(self) -> str | None:
        """`cancelled`, `preempted`, `gang`, `timeout`, `lease_expired` or `shutdown`, if any."""
        stopped = self._attempt.stopped if self.stopping else None
        return None if stopped is None else stopped.cause or stopped.state

    @property
    def cancel_requested(self) -> bool:
        return self._attempt.answer_check(self._attempt.cancel_requested)

    @property
    def lost(self) -> bool:
        """Whether the lease may have gone to someone else."""
        return self._attempt.lost()

    def raise_if_stopping(self) -> None:
        """Raise `JobStopped` if the handler should give up."""
        self._attempt.raise_if_stopping()

    def sleep(self, seconds: float) -> None:
        """`time.sleep` for plain handlers, cut short by `JobStopped` if the job must stop."""
        self._attempt.waits.add(stopped := Flag())
        try:
            self.raise_if_stopping()
            stopped.wait(seconds)
        finally:
            self._attempt.waits.remove(stopped)
        self.raise_if_stopping()

    def record_usage(
        self, *, input_tokens: int | None = None, output_tokens: int | None = None, **units: float
    ) -> None:
        """Add to the usage that is stored with this attempt."""
        amounts = {"input_tokens": input_tokens, "output_tokens": output_tokens, **units}
        add_usage(vars(self._attempt).setdefault("usage", {}), amounts)

    def assert_fence(self, conn: Any) -> None:
        """Raise `LeaseLost` unless the lease is held; keep it until `conn`'s transaction ends."""
        self._attempt.core.run(attempt_calls.fence_call(self._attempt, conn))

    async def aassert_fence(self, conn: Any) -> None:
        """`assert_fence` on an async connection."""
        await self._attempt.core.arun(attempt_calls.fence_call(self._attempt, conn))

    def complete(self, conn: Any, result: object = None) -> None:
        """Complete the job in `conn`'s open transaction, so that both commit or neither does.

        `conn` is psycopg's, SQLAlchemy's or Django's. Raises `LeaseLost` if the job has gone to
        another worker. Once the transaction commits, nothing that the handler does changes the
        outcome; if it does not commit, the attempt fails.
        """
        self._attempt.core.run(attempt_calls.complete_call(self._attempt, conn, result))

    async def acomplete(self, conn: Any, result: object = None) -> None:
        """`complete` on an async connection or session."""
        await self._attempt.core.arun(attempt_calls.complete_call(self._attempt, conn, result))

    def progress(
        self, done: float | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Say how far the job is. Never waits: the latest report is stored twice a second."""
        attempt_calls.report_progress(self._attempt, done, total, message)

    def authority(self) -> Authority:
        """The job's capabilities and secrets."""
        return self._attempt.core.drive(self._authority())

    async def aauthority(self) -> Authority:
        return await self._attempt.core.adrive(self._authority())

    def attempt_token(self) -> str:
        """A new secret that acts for this attempt, and dies with its lease."""
        return self._attempt.core.drive(attempt_tokens.issue(self._attempt.id, self.token))

    async def aattempt_token(self) -> str:
        return await self._attempt.core.adrive(attempt_tokens.issue(self._attempt.id, self.token))

    def spawn(
        self,
        key: str,
        task: Returning[Result] | str,
        args: Arguments | None = None,
        **options: Unpack[BulkOptions],
    ) -> Child[Result]:
        """Start a child job, or find the one that an earlier run started under `key`."""
        return self._attempt.core.drive(Spawner(self._tree, key, task, options).spawn(args))

    async def aspawn(
        self,
        key: str,
        task: Returning[Result] | str,
        args: Arguments | None = None,
        **options: Unpack[BulkOptions],
    ) -> Child[Result]:
        """`spawn` for async handlers."""
        return await self._attempt.core.adrive(Spawner(self._tree, key, task, options).spawn(args))

    def fan_out(
        self,
        key: str,
        task: Returning[Result] | str,
        args: Iterable[Arguments],
        **options: Unpack[BulkOptions],
    ) -> Children[Result]:
        """Start a child for each item of `args`, which is read a page at a time.

        Once all have been started, a replay finds them under `key` and leaves `args` unread.
        """
        return self._attempt.core.drive(Spawner(self._tree, key, task, options).fan_out(args))

    async def afan_out(
        self,
        key: str,
        task: Returning[Result] | str,
        args: Iterable[Arguments] | AsyncIterable[Arguments],
        **options: Unpack[BulkOptions],
    ) -> Children[Result]:
        """`fan_out` for async handlers. `args` may be an async iterable."""
        spawner = Spawner(self._tree, key, task, options)
        if isinstance(args, AsyncIterable):
            return await spawner.afan_out(args)
        return await self._attempt.core.adrive(spawner.fan_out(args))

    @overload
    def gather(self, children: Iterable[Child[T]]) -> list[T]: ...
    @overload
    def gather(self, children: Iterable[Children[T]]) -> list[list[T]]: ...
    @overload
    def gather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]: ...
    def gather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Suspend this job until all have ended, and return their results: a list for a fan-out.

        The first failure in order is raised, or with `return_exceptions` takes its result's place.
        """
        return self._attempt.core.drive(gather(self._tree, children, return_exceptions))

    @overload
    async def agather(self, children: Iterable[Child[T]]) -> list[T]: ...
    @overload
    async def agather(self, children: Iterable[Children[T]]) -> list[list[T]]: ...
    @overload
    async def agather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]: ...
    async def agather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]:
        """`gather` for async handlers."""
        return await self._attempt.core.adrive(gather(self._tree, children, return_exceptions))

    def suspend(self, name: str, until: Duration | datetime) -> None:
        """Sleep without a slot or a worker, up to a time or for a while from the first call."""
        self._attempt.core.drive(self._tree.sleep(name, until))

    async def asuspend(self, name: str, until: Duration | datetime) -> None:
        """`suspend` for async handlers."""
        await self._attempt.core.adrive(self._tree.sleep(name, until))

    def wait_for(self, name: str, *, timeout: Duration | None = None) -> Any:
        """Wait for a signal without a slot or a worker, and return its payload.

        Each signal answers one call, and its replays. Raises SignalTimeout after `timeout`.
        """
        return self._attempt.core.drive(self._part(Signals).wait_for(name, timeout))

    async def await_for(self, name: str, *, timeout: Duration | None = None) -> Any:
        """`wait_for` for async handlers."""
        return await self._attempt.core.adrive(self._part(Signals).wait_for(name, timeout))

    def charge(self, *, key: str | None = None, **amounts: float) -> None:
        """Charge `calls`, `retries` or `credits` to the root's budget, before spending them.

        Raises BudgetExhausted. With a `key`, this job is charged once however often it runs.
        """
        self._attempt.core.run(self._tree.charge(key, amounts))

    async def acharge(self, *, key: str | None = None, **amounts: float) -> None:
        """`charge` for async handlers."""
        await self._attempt.core.arun(self._tree.charge(key, amounts))

    @property
    def _journal(self) -> Journal:
        return self._part(Journal)

    @property
    def _tree(self) -> Tree:
        return self._part(Tree)

    def _part(self, kind: Callable[[Attempt], T]) -> T:
        """Made on first use, and only once however many threads ask."""
        name, made = f"_{kind.__name__}", vars(self)
        return cast(T, made.get(name) or made.setdefault(name, kind(self._attempt)))

    def _authority(self) -> Plan[Authority]:
        facts = {"attempt": self.attempt, "task": self.task, "tenant": self.tenant}
        return attempt_tokens.job_authority(self._attempt.id, self.token, **facts)

    def _as_holder(self) -> Holder:
        place = self._attempt.id, self.token, self.resource, self.tenant
        return Holder(self._attempt.core, *place, self.raise_if_stopping)
