"""The core that both clients share: settings, what is open, and the running of plans."""

import os
import socket
import uuid
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

from coordinator.client.plans import Emit, Plan, Stream
from coordinator.client.renewal import Renewer
from coordinator.client.state import ClientState
from coordinator.db.drivers import adrive, drive
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.transport import Pool, Transport
from coordinator.logs import escape_records

T = TypeVar("T")

escape_records()  # here, since every part of the package imports this module

_cores: "weakref.WeakSet[Core]" = weakref.WeakSet()
# A child keeps what it inherited, so that none of its parent's clean-up runs there.
_inherited: list[ClientState] = []


class Core:
    def __init__(
        self, transport: Transport, *, lease_ttl: float, host: str | None, call_connections: int
    ) -> None:
        self.transport = transport
        self.lease_ttl = lease_ttl
        self.host = host or os.environ.get("COORDINATOR_HOST") or socket.gethostname()
        self._call_connections = call_connections
        self._new_state()
        _cores.add(self)

    @property
    def renewer(self) -> Renewer:
        return self.client_state.renewer

    def new_owner(self) -> str:
        return f"{self.host[:200]}:{uuid.uuid4()}"

    def pool(self, size: int = 1) -> Pool:
        """Connections for the caller alone, who closes them."""
        return self.transport.pool(size)

    def run(self, operation: Operation) -> list[Row]:
        if isinstance(operation, Call):
            if operation.conn is not None:
                return self.transport.run_in_transaction(operation)
            may_join = operation.function in self.transport.joining
            if may_join and (rows := self.transport.join(operation)) is not None:
                return rows
        return self.client_state.coalesced_calls.run(operation)

    async def arun(self, operation: Operation) -> list[Row]:
        if isinstance(operation, Call):
            if operation.conn is not None:
                return await self.transport.arun_in_transaction(operation)
            may_join = operation.function in self.transport.joining
            if may_join and (rows := await self.transport.ajoin(operation)) is not None:
                return rows
        self.client_state.has_async_callers = True
        return await self.client_state.coalesced_async_calls.arun(operation)

    def drive(self, plan: Plan[T]) -> T:
        return drive(plan, self.run)

    async def adrive(self, plan: Plan[T]) -> T:
        return await adrive(plan, self.arun)

    def iterate(self, stream: Stream[T]) -> Iterator[T]:
        try:
            while emitted := self.drive(until_emit(stream)):
                yield emitted.item
        finally:
            stream.close()

    async def aiterate(self, stream: Stream[T]) -> AsyncIterator[T]:
        try:
            while emitted := await self.adrive(until_emit(stream)):
                yield emitted.item
        finally:
            stream.close()

    def run_later(self, plan: Plan[Any]) -> None:
        """Run a plan in the background, for a caller that cannot wait for it."""
        client = self.client_state
        client.background.run_once(lambda: adrive(plan, client.run_through_outage))

    def close(self) -> None:
        """Close what is open. The next call opens it again."""
        close = self._close_state
        self._new_state()
        close()

    def _new_state(self) -> None:
        self.client_state = ClientState(self.transport, self.new_owner(), self._call_connections)
        # Also runs when the client is forgotten, and when the interpreter exits.
        self._close_state = weakref.finalize(self, self.client_state.close)


def until_emit(stream: Stream[T]) -> Plan[Emit[T] | None]:
    """The part of a stream up to its next item, as a plan."""
    try:
        action = next(stream)
        while not isinstance(action, Emit):
            try:
                result = yield action
            except BaseException as error:
                action = stream.throw(error)
            else:
                action = stream.send(result)
    except StopIteration:
        return None
    return action


def _after_fork() -> None:
    for core in _cores:
        _inherited.append(core.client_state)
        core._close_state.detach()
        core._new_state()


os.register_at_fork(after_in_child=_after_fork)
