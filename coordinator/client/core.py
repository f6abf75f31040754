"""The core that both fronts share: settings, what is open, and the running of plans."""

import os
import socket
import uuid
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from coordinator.client.keeper import Keeper
from coordinator.client.plans import Emit, Plan, Step, Stream, Wait
from coordinator.client.runtime import Runtime
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.transport import Lane, Transport
from coordinator.logs import escape_records

T = TypeVar("T")

escape_records()  # here, since every part of the package imports this module

_cores: "weakref.WeakSet[Core]" = weakref.WeakSet()
# A child keeps what it inherited, so that none of its parent's clean-up runs there.
_inherited: list[Runtime] = []


class Core:
    def __init__(
        self,
        transport: Transport,
        *,
        lease_ttl: float,
        host: str | None,
        call_connections: int,
        upkeep_silence: float,
    ) -> None:
        self.transport = transport
        self.lease_ttl = lease_ttl
        self.host = host or os.environ.get("COORDINATOR_HOST") or socket.gethostname()
        self._call_connections = call_connections
        self._upkeep_silence = upkeep_silence
        self._start_afresh()
        _cores.add(self)

    @property
    def keeper(self) -> Keeper:
        return self.runtime.keeper

    def new_owner(self) -> str:
        return f"{self.host[:200]}:{uuid.uuid4()}"

    def lane(self, size: int = 1) -> Lane:
        """Connections for the caller alone, who closes them."""
        return self.transport.lane(size)

    def run(self, operation: Operation) -> list[Row]:
        if isinstance(operation, Call) and operation.conn is not None:
            return self.transport.run_in_transaction(operation)
        return self.runtime.shared_calls.run(operation)

    async def arun(self, operation: Operation) -> list[Row]:
        if isinstance(operation, Call) and operation.conn is not None:
            return await self.transport.arun_in_transaction(operation)
        self.runtime.has_async_callers = True
        return await self.runtime.shared_async_calls.arun(operation)

    def drive(self, plan: Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                try:
                    result = self._take(step)
                except BaseException as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(result)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]

    async def adrive(self, plan: Plan[T]) -> T:
        return await _adrive(plan, self.arun)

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

    def later(self, plan: Plan[Any]) -> None:
        """Run a plan in the background, for a caller that cannot wait for it."""
        runtime = self.runtime
        runtime.background.errand(lambda: _adrive(plan, runtime.run_through_outage))

    def close(self) -> None:
        """Close what is open. The next call opens it again."""
        close = self._close_runtime
        self._start_afresh()
        close()

    def _take(self, step: Step) -> Any:
        return step.flag.wait(step.timeout) if isinstance(step, Wait) else self.run(step)

    def _start_afresh(self) -> None:
        self.runtime = Runtime(
            self.transport, self.new_owner(), self._call_connections, self._upkeep_silence
        )
        # Also runs when the client is forgotten, and when the interpreter exits.
        self._close_runtime = weakref.finalize(self, self.runtime.close)


async def _adrive(plan: Plan[T], arun: Callable[[Operation], Any]) -> T:
    try:
        step = next(plan)
        while True:
            try:
                if isinstance(step, Wait):
                    result = await step.flag.await_set(step.timeout)
                else:
                    result = await arun(step)
            except GeneratorExit:
                plan.close()
                raise
            except BaseException as error:
                step = plan.throw(error)
            else:
                step = plan.send(result)
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]


def until_emit(stream: Stream[T]) -> Plan[Emit[T] | None]:
    """The part of a stream up to its next item, as a plan."""
    try:
        step = next(stream)
        while not isinstance(step, Emit):
            try:
                result = yield step
            except BaseException as error:
                step = stream.throw(error)
            else:
                step = stream.send(result)
    except StopIteration:
        return None
    return step


def _after_fork() -> None:
    for core in _cores:
        _inherited.append(core.runtime)
        core._close_runtime.detach()
        core._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
