"""The database as routes see it: a pool for calls, one for reports, and a listener."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from coordinator.db.coalescing import Coalescer
from coordinator.db.maintenance import maintain
from coordinator.db.operations import Call, Operation, Read, Row
from coordinator.db.postgres.database import Database
from coordinator.db.postgres.statements import hiding_payloads
from coordinator.db.transport import Message
from coordinator.db.waiting import Flag
from coordinator.service.errors import unless_refused
from coordinator.service.long_polls import LISTENER_OWNER, LongPolls
from coordinator.service.outages import outages
from coordinator.service.redaction import hide_payloads
from coordinator.service.report_pool import ReportPool

DEFAULT_CONNECTIONS = 8
_RETRY_FOR = 5.0  # protocol clients give up after 10 s


class Queries:
    """Arguments that are None keep their default. Pass a JSON array through `jsontext.encode`."""

    def __init__(self, arun: Callable[[Operation], Awaitable[list[Row]]]) -> None:
        self._arun = arun

    async def run(self, operation: Operation) -> list[Row]:
        rows = await self._arun(operation)
        if hiding_payloads.get() and isinstance(operation, Call):
            for row in rows:
                hide_payloads(operation.function, row)
        return rows

    async def row(self, function: str, /, **arguments: Any) -> Row:
        """Call a SQL function that returns one row and is safe to repeat."""
        [row] = await self.run(Call(function, arguments))
        return row

    async def value(self, function: str, /, **arguments: Any) -> Any:
        """Call a scalar SQL function that is safe to repeat."""
        return (await self.row(function, **arguments))[function]

    async def answer(self, function: str, /, **arguments: Any) -> Any:
        """The `value` of a function of the runner protocol. Raises it if it is a refusal."""
        return unless_refused(await self.value(function, **arguments))

    async def read(self, view: str, /, *order_by: str, **equal_to: Any) -> list[Row]:
        """Read a view. `-name` sorts downwards, and filters that are None are left out."""
        return await self.run(Read(view, [(k, "=", v) for k, v in equal_to.items()], order_by))


class Backend(Queries):
    """Its own queries must be quick, since heartbeats wait behind them. Others go to `reports`."""

    def __init__(self, dsn: str | None, schema: str | None, connections: int) -> None:
        for_reports = math.ceil(connections / 3)
        for_calls = max(connections - for_reports, 1)
        self.database = Database(dsn, schema, None, retry_for=_RETRY_FOR, timeout=30.0)
        self.pool = self.database.pool(for_calls)
        super().__init__(Coalescer(self.pool, _RETRY_FOR).arun)
        self.report_pool = ReportPool(self.database, for_reports, self.pool)
        self.reports = Queries(self.report_pool.arun)
        self.repoll_limit = asyncio.Semaphore(max(for_calls // 2, 1))
        """Held by a woken long poll, so that a thousand of them leave connections for others."""
        self.long_polls = LongPolls(lambda: self.listener.listening)
        self.listener = self.database.listener(LISTENER_OWNER, self._deliver, self.pool)
        self._schedules_changed = Flag()

    async def listen(self) -> None:
        await self.listener.run()

    async def maintain(self) -> None:
        """Callers over HTTP do no housekeeping, so the server does it for them."""
        await maintain(self.pool, self.database.timeout, self._schedules_changed, outages.failed)

    def _deliver(self, message: Message) -> None:
        if "schedules" in message or "resync" in message:
            self._schedules_changed.set()
        self.long_polls.deliver(message)


async def backend_of(connection: HTTPConnection) -> Backend:
    backend: Backend = connection.app.state.backend
    return backend


async def _reports_of(connection: HTTPConnection) -> Queries:
    return (await backend_of(connection)).reports


Db = Annotated[Backend, Depends(backend_of)]
Reports = Annotated[Queries, Depends(_reports_of)]
