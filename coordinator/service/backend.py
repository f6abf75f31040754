"""The database as routes see it: a small pool, and one listening connection."""

import asyncio
import logging
from typing import Annotated, Any

from fastapi import Depends
from starlette.requests import HTTPConnection

from coordinator.db.database import Database
from coordinator.db.hiding import hiding_payloads
from coordinator.db.operations import Call, Operation, Read, Row
from coordinator.db.sharing import Sharing
from coordinator.errors import CoordinatorError
from coordinator.service.hints import OWNER, Hints
from coordinator.service.observers import hide_payloads

log = logging.getLogger("coordinator")

DEFAULT_CONNECTIONS = 8
_PATIENCE = 5.0  # protocol clients give up after 10 s
_MAINTAIN_EVERY = 5.0


class Backend:
    """Arguments that are None keep their default. Pass a JSON array through `jsontext.encode`."""

    def __init__(self, dsn: str | None, schema: str | None, connections: int) -> None:
        self.database = Database(dsn, schema, None, patience=_PATIENCE, silence=30.0)
        self.lane = self.database.lane(connections)
        self._sharing = Sharing(self.lane, _PATIENCE)
        self.second_looks = asyncio.Semaphore(max(connections // 2, 1))
        """Held by a woken long poll, so that a thousand of them leave connections for others."""
        self.hints = Hints(lambda: self.listener.listening)
        self.listener = self.database.listener(OWNER, self.hints.deliver, self.lane)

    async def run(self, operation: Operation) -> list[Row]:
        rows = await self._sharing.arun(operation)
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

    async def read(self, view: str, /, *order_by: str, **equal_to: Any) -> list[Row]:
        """Read a view. `-name` sorts downwards, and filters that are None are left out."""
        return await self.run(Read(view, [(k, "=", v) for k, v in equal_to.items()], order_by))

    async def listen(self) -> None:
        await self.listener.run()

    async def maintain(self) -> None:
        """Callers over HTTP do no housekeeping, so the server does it for them."""
        while True:
            pause = _MAINTAIN_EVERY
            try:
                due = await self.row("maintain")
                pause = min(due["wake_in"], pause)
                if due["details"].get("prune_history"):
                    await self.run(Call("prune_history"))
            except CoordinatorError as error:
                log.warning("maintenance failed: %s", error)
            await asyncio.sleep(pause)


async def backend_of(connection: HTTPConnection) -> Backend:
    backend: Backend = connection.app.state.backend
    return backend


Db = Annotated[Backend, Depends(backend_of)]
