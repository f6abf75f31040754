"""A worker's calls to the database: its registration and its `exchange` calls."""

import contextlib
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

from coordinator.client.core import Core
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call
from coordinator.db.transport import Listener, Message
from coordinator.errors import UnknownWorker

_RETRY_FOR = 5.0
MAX_REPORTS = 5_000
_MAX_REPORT_BYTES = 4 << 20  # in one call; escaped again for HTTP, they still fit in a body


def how_many_fit(reports: Iterable[str]) -> int:
    """How many of the first reports go into one call. One always does: each has its own limit."""
    count = size = 0
    for report in islice(reports, MAX_REPORTS):
        size += len(report) if report.isascii() else len(report.encode())
        if count and size > _MAX_REPORT_BYTES:
            break
        count += 1
    return count


class Reply(NamedTuple):
    since: float  # `time.monotonic()` before the call, from which the granted leases count
    jobs: list[dict[str, Any]]
    refused: list[dict[str, Any]]
    seen: int
    wake_in: float | None


class WorkerCalls:
    def __init__(self, core: Core, registration: dict[str, Any]) -> None:
        self.registration = registration  # `register_worker`'s arguments
        self.owner: str = registration["owner"]
        self.seen = 0  # grants after this one are delivered again
        self._core = core
        self._open = contextlib.ExitStack()
        self._pool = self._open.enter_context(contextlib.closing(core.pool()))

    def listener(self, deliver: Callable[[Message], None]) -> Listener:
        client = self._core.client_state
        client.background.keep_running(client.maintain)

        def on_message(message: Message) -> None:
            if "schedules" in message:
                client.schedules_changed.set()
            deliver(message)

        # Its pings must not use the renewal connection: a handler could block the loop during one.
        listener = self._core.transport.listener(self.owner, on_message, self._pool)
        client.worker_listeners.add(listener)
        self._open.callback(client.worker_listeners.discard, listener)
        return listener

    async def register(self) -> None:
        await self._call("register_worker", **self.registration, seen=self.seen)

    async def exchange(self, reports: list[str], want: int, attached: bool = False) -> Reply:
        """Safe to repeat, until the caller accepts the reply's jobs by advancing `seen`."""
        finished = Json(f"[{','.join(reports)}]")
        repeated = False
        while True:
            since = time.monotonic()
            try:
                row = await self._call(
                    "exchange",
                    owner=self.owner,
                    finished=finished,
                    want=want,
                    seen=self.seen,
                    attached=attached,
                )
            except UnknownWorker:
                await self.register()
                continue
            jobs = row["jobs"] or []
            # A reply that lay unread, as under a blocked event loop, may grant leases that have
            # since lapsed. Asking again renews those that still hold, and leaves out the rest.
            took = time.monotonic() - since
            if repeated or not any(took > job["lease_ttl"] / 2 for job in jobs):
                return Reply(since, jobs, row["refused"] or [], row["seen"], row["wake_in"])
            repeated = True

    async def unfinished(self) -> bool:
        try:
            return bool((await self._call("unfinished", owner=self.owner))["unfinished"])
        except UnknownWorker:
            return True

    async def slots_on_host(self) -> dict[str, int | None]:
        """Of those of its resources that have slots per host. None if the host is not declared."""
        asked = {key: self.registration[key] for key in ("resources", "host")}
        return dict((await self._call("slots_on_host", **asked))["slots_on_host"])

    async def unregister(self) -> None:
        await self._call("unregister_worker", owner=self.owner)

    def close(self) -> None:
        self._open.close()

    async def _call(self, function: str, **arguments: Any) -> dict[str, Any]:
        (row,) = await self._pool.arun(Call(function, arguments, retry_for=_RETRY_FOR))
        return row
