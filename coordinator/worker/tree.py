"""What a running job can do as part of a tree: spawn, wait, sleep and charge."""

from collections.abc import AsyncIterable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Unpack
from uuid import uuid4

from coordinator.client.core import Core
from coordinator.client.options import BulkOptions, Duration, name_of, seconds
from coordinator.client.plans import Plan, one
from coordinator.db.operations import Call, Row
from coordinator.errors import TreeRefused
from coordinator.worker import offspring
from coordinator.worker.offspring import Child, Children
from coordinator.worker.outcomes import Outcome, failed_for_good, outcome_of
from coordinator.worker.spawning import Spawning

if TYPE_CHECKING:
    from coordinator.worker.tasks import Task

Arguments = Mapping[str, Any]

SUSPENDED = Outcome("suspended")
_LONGEST_SLEEP = 1e10  # past the database's limit, and within a timedelta's


class Suspended(BaseException):
    """Unwinds a handler that must wait. It is no `Exception`, so that handlers let it pass."""


class TreeMethods:
    """A part of `RunningJob`."""

    _grant: dict[str, Any]
    _stopped: Outcome | None
    _told: bool

    if TYPE_CHECKING:

        @property
        def _core(self) -> Core: ...
        def raise_if_stopping(self) -> None: ...
        def _cancel(self) -> None: ...

    @property
    def parent(self) -> int | None:
        """The id of the job that spawned this one."""
        return self._option("parent", None)  # type: ignore[no-any-return]

    @property
    def root(self) -> int:
        """The id of the job at the top of the tree, which may be this one."""
        return int(self._option("root", self._grant["id"]))

    @property
    def depth(self) -> int:
        """0 for a root."""
        return int(self._option("depth", 0))

    def spawn(
        self,
        key: str,
        task: "Task[..., Any] | str",
        args: Arguments | None = None,
        **options: Unpack[BulkOptions],
    ) -> Child:
        """Start a child job, or find the one that an earlier run started under `key`."""
        return self._core.drive(Spawning(self, key, task, options).only(args))

    async def aspawn(
        self,
        key: str,
        task: "Task[..., Any] | str",
        args: Arguments | None = None,
        **options: Unpack[BulkOptions],
    ) -> Child:
        """`spawn` for async handlers."""
        return await self._core.adrive(Spawning(self, key, task, options).only(args))

    def fan_out(
        self,
        key: str,
        task: "Task[..., Any] | str",
        args: Iterable[Arguments],
        **options: Unpack[BulkOptions],
    ) -> Children:
        """Start a child for each item of `args`, which is read a page at a time.

        Once all have been started, a replay finds them under `key` and leaves `args` unread.
        """
        return self._core.drive(Spawning(self, key, task, options).each(args))

    async def afan_out(
        self,
        key: str,
        task: "Task[..., Any] | str",
        args: Iterable[Arguments] | AsyncIterable[Arguments],
        **options: Unpack[BulkOptions],
    ) -> Children:
        """`fan_out` for async handlers. `args` may be an async iterable."""
        spawning = Spawning(self, key, task, options)
        if isinstance(args, AsyncIterable):
            return await spawning.each_async(args)
        return await self._core.adrive(spawning.each(args))

    def gather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]:
        """Suspend this job until all have ended, and return their results: a list for a fan-out.

        The first failure in order is raised, or with `return_exceptions` takes its result's place.
        """
        return self._core.drive(offspring.gather(self, children, return_exceptions))

    async def agather(
        self, children: Iterable[Child | Children], *, return_exceptions: bool = False
    ) -> list[Any]:
        """`gather` for async handlers."""
        return await self._core.adrive(offspring.gather(self, children, return_exceptions))

    def suspend(self, name: str, until: Duration | datetime) -> None:
        """Sleep without a slot or a worker, up to a time or for a while from the first call."""
        self._core.drive(self._sleep(name, until))

    async def asuspend(self, name: str, until: Duration | datetime) -> None:
        """`suspend` for async handlers."""
        await self._core.adrive(self._sleep(name, until))

    def charge(self, *, key: str | None = None, **amounts: float) -> None:
        """Charge `calls`, `retries` or `credits` to the root's budget, before spending them.

        Raises BudgetExhausted. With a `key`, this job is charged once however often it runs.
        """
        self._core.run(self._charge(key, amounts))

    async def acharge(self, *, key: str | None = None, **amounts: float) -> None:
        """`charge` for async handlers."""
        await self._core.arun(self._charge(key, amounts))

    def _charge(self, key: str | None, amounts: Mapping[str, float]) -> Call:
        reservation = uuid4().hex if key is None else name_of("key", key)
        return self._as_job("charge_tree", reservation=reservation, charges=amounts)

    def _sleep(self, name: str, until: Duration | datetime) -> Plan[None]:
        self._use_once("sleep", name)
        if isinstance(until, datetime):
            call = self._as_job("sleep", key=name, until=until)
        else:
            length = min(max(seconds("until", until), -1), _LONGEST_SLEEP)
            call = self._as_job("sleep", key=name, duration=timedelta(seconds=length))
        self._suspend_unless_ready((yield from one(call)))

    def _suspend_unless_ready(self, answer: Row) -> None:
        if answer["status"] != "ready":
            # As a reason to stop, it is the outcome even if the handler swallows the exception.
            self._stopped = self._stopped or SUSPENDED
            self._told = True
            raise Suspended

    def _as_job(self, function: str, **arguments: Any) -> Call:
        fence = {"id": self._grant["id"], "token": self._grant["token"]}
        return Call(function, fence | arguments, silence=120)

    def _use_once(self, kind: str, key: str) -> None:
        """A second use in one run would be taken for a replay of the first, and skipped."""
        used: set[tuple[str, str]] = vars(self).setdefault("_used_keys", set())
        if (kind, name_of("key", key)) in used:
            raise TreeRefused(
                f"this job has already used the {kind} key {key!r}: give each its own"
            )
        used.add((kind, key))

    def _option(self, name: str, default: Any) -> Any:
        return (self._grant.get("options") or {}).get(name, default)


@outcome_of.register
def _refused(error: TreeRefused) -> Outcome:
    return failed_for_good(str(error))
