"""Who waits for what in this process. Notifications wake them; one shared poll backs that up."""

import logging
import math
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from coordinator.db.operations import Call, Row
from coordinator.db.pages import PAGE_BYTES
from coordinator.db.transport import Listener, Message, Pool
from coordinator.db.waiting import Alarm, Flag
from coordinator.errors import CoordinatorError

log = logging.getLogger("coordinator")

T = TypeVar("T")

SAFETY_POLL = 5.0
POLL_WITHOUT_NOTIFICATIONS = 0.2
# Small enough that a renewal never waits long behind a poll.
PAGE = 1000
_REMEMBERED_GRANTS = 4096


def pages(items: Sequence[T], size: int = PAGE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def unanswered(ids: Sequence[int], rows: list[Row]) -> Sequence[int]:
    """The ids that a reply of `watch` had no room for."""
    if rows and rows[-1]["details"].pop("more", False):
        return ids[ids.index(rows[-1]["id"]) + 1 :]
    return ()


class _Poller:
    def __init__(self, pool: Pool, listener: Callable[[], Listener], timeout: float) -> None:
        self.closed = False
        self._pool = pool
        self._listener = listener
        self._timeout = timeout
        self._alarm = Alarm()
        self._min_interval = 0.0

    def poll_in(self, seconds: float) -> None:
        self._alarm.set(time.monotonic() + seconds)

    async def run(self) -> None:
        while True:
            await self._alarm.wait()
            started = time.monotonic()
            self.poll_in(SAFETY_POLL * 2)  # in case this poll raises something unexpected
            try:
                wanted = await self._poll()
            except CoordinatorError as error:
                log.debug("a poll failed: %s", error)
                wanted = 0.5
            # However many wait, polling takes at most about a fifth of the time.
            self._min_interval = 4 * (time.monotonic() - started)
            if wanted < math.inf:
                self.poll_in(min(wanted, max(self._interval(), self._min_interval)))

    def _interval(self) -> float:
        return SAFETY_POLL if self._listener().listening else POLL_WITHOUT_NOTIFICATIONS

    async def _ask(self, function: str, arguments: dict[str, Any]) -> list[Row]:
        return await self._pool.arun(Call(function, arguments, retry_for=0, timeout=self._timeout))

    async def _poll(self) -> float:
        """Return the longest time until the next poll: infinite if nobody waits."""
        raise NotImplementedError


class Waiter:
    """One ticket's wait. `answer` is set once: an admission row that is not `queued`."""

    __slots__ = (
        "answer",
        "answered_at",
        "flag",
        "id",
        "keyed",
        "ours",
        "since",
        "since_is_valid",
        "ttl",
    )

    def __init__(self, id: int, ttl: float, since: float, *, ours: bool, keyed: bool) -> None:
        self.id = id
        self.keyed = keyed
        self.ours = ours
        """False if a repeated idempotency key gave us another process's ticket."""
        self.since_is_valid = True
        """False if its grant may be older than `since`."""
        self.ttl = ttl
        self.since = since
        """When the last call that found it queued started. A grant's lease runs from then."""
        self.answer: Row | None = None
        self.answered_at = math.inf
        self.flag = Flag()

    def update(self, row: Row, asked_at: float) -> None:
        if row["status"] == "queued":
            self.since = max(self.since, asked_at)
        elif self.answer is None:
            self.answer, self.answered_at = row, time.monotonic()
            self.flag.set()


class TicketPoller(_Poller):
    """Keeps waiting tickets alive, and wakes each with its grant or its end."""

    def __init__(self, pool: Pool, listener: Callable[[], Listener], timeout: float) -> None:
        super().__init__(pool, listener, timeout)
        # One ticket has several waiters if they gave one idempotency key.
        self._waiters: dict[int, list[Waiter]] = {}
        self._early_grants: OrderedDict[int, Row] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiters)

    def __contains__(self, id: int) -> bool:
        return id in self._waiters

    def add(self, waiter: Waiter, wake_in: float | None, *, attached: bool) -> None:
        self._waiters.setdefault(waiter.id, []).append(waiter)
        if early := self._early_grants.pop(waiter.id, None):
            waiter.update(early, 0.0)
        # If listening began during the call, the poll that followed came too soon for this one.
        missed = not attached and self._listener().listening
        interval = max(self._min_interval, 0.05 if missed else self._interval())
        self.poll_in(min(interval, waiter.ttl / 4, math.inf if wake_in is None else wake_in))
        if self.closed:
            waiter.flag.set()

    def remove(self, waiter: Waiter) -> None:
        """Safe in a finalizer: it takes no lock."""
        group = self._waiters.get(waiter.id, [])
        if waiter in group:
            group.remove(waiter)
        if not group:
            self._waiters.pop(waiter.id, None)
        self._early_grants.pop(waiter.id, None)

    def granted(self, message: Message) -> None:
        id = message["granted"]
        row = {
            "status": "admitted",
            "id": id,
            "token": message["token"],
            "details": message,
        }
        # The notification can overtake the reply that tells the caller its id. So leave it for
        # `add` to find, and only then look for a waiter.
        self._early_grants[id] = row
        for waiter in self._waiters.get(id, [])[:]:
            waiter.update(row, 0.0)
        if len(self._early_grants) > _REMEMBERED_GRANTS:
            self._early_grants.popitem(last=False)

    def ended(self, ids: Sequence[int]) -> None:
        if not ids or any(id in self._waiters for id in ids):
            self.poll_in(0.0)

    def close(self) -> None:
        self.closed = True
        for waiter in self.waiters():
            waiter.flag.set()

    def waiters(self) -> list[Waiter]:
        return [waiter for group in self._waiters.copy().values() for waiter in group[:]]

    async def _poll(self) -> float:
        waiting = [waiter for waiter in self.waiters() if waiter.answer is None]
        wanted = min((waiter.ttl / 4 for waiter in waiting), default=math.inf)
        for page in pages(waiting):
            asked_at = time.monotonic()
            rows = await self._ask(
                "poll_tickets",
                {"ids": [waiter.id for waiter in page], "attached": self._listener().attached},
            )
            answers = {row["id"]: row for row in rows}
            for waiter in page:
                if row := answers.get(waiter.id):
                    waiter.update(row, asked_at)
                    if waiter.answer is None:
                        wanted = min(wanted, (row["details"] or {}).get("wake_in", math.inf))
        return max(wanted, 0.005)


class Watch:
    """One caller's wait for jobs. `maybe_ended` holds ids that have probably ended."""

    __slots__ = ("flag", "key", "maybe_ended", "pending")

    def __init__(self, ids: Sequence[int]) -> None:
        self.key = ids[0] if len(ids) == 1 else None
        self.pending = set(ids)
        self.maybe_ended: deque[int] = deque()
        self.flag = Flag()


class JobPoller(_Poller):
    """Tells watchers which jobs to ask about. They fetch the outcomes themselves."""

    def __init__(
        self, pool: Pool, listener: Callable[[], Listener], timeout: float, owner: str
    ) -> None:
        super().__init__(pool, listener, timeout)
        self._owner = owner
        # Most watch one job, and are found by its id. The rest are under None.
        self._watches: dict[int | None, set[Watch]] = {}
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._pending())

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.setdefault(watch.key, set()).add(watch)
        self.poll_in(max(self._interval(), self._min_interval))

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches[watch.key].discard(watch)
            if not self._watches[watch.key]:
                del self._watches[watch.key]

    def ended(self, ids: Sequence[int]) -> None:
        if not ids:
            self.poll_in(0.0)
        for id in ids:
            for watch in (*self._watches.get(id, ()), *self._watches.get(None, ())):
                if id in watch.pending:
                    watch.maybe_ended.append(id)
                    watch.flag.set()

    def close(self) -> None:
        self.closed = True
        for watch in self._all():
            watch.flag.set()

    def _all(self) -> list[Watch]:
        with self._lock:
            return [watch for group in list(self._watches.values()) for watch in list(group)]

    def _pending(self) -> list[int]:
        return list(set().union(*(watch.pending for watch in self._all())))

    async def _poll(self) -> float:
        pending = self._pending()
        for page in pages(pending):
            asked = {"owner": self._owner, "ids": page, "max_bytes": PAGE_BYTES}
            if rows := await self._ask("watch", asked):
                self.ended([*(row["id"] for row in rows), *unanswered(page, rows)])
        return 60.0 if pending else math.inf
