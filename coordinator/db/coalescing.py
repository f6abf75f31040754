"""Joins ticket calls that are made at the same time into one, which needs one turn and one commit.

A call is sent at once, unless one of its group is in flight. Those that come meanwhile form a
batch, which the first of them sends when that call returns. Whatever it leaves unanswered is then
sent alone, so each caller gets its own error. See sql/features/shared_calls.sql.
"""

import json
import threading
import time
from collections.abc import Generator
from typing import Any

from coordinator.db.drivers import adrive, drive
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.postgres.statements import acting_for, as_text
from coordinator.db.transport import Pool
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import CoordinatorError, DatabaseUnavailable, ResourceLocked

FUNCTION = "exchange_tickets"
MAX_CALLS = 100
_MAX_ARGUMENT_BYTES = 4096
# A call that takes longer probably waits for a lock, and the next need not wait with it.
_MAX_WAIT_FOR_PREVIOUS = 0.25
_COMMON_KEYS = {"owner", "host", "attached", "options", "call_id"}
# What `exchange_tickets` understands. A call with any other argument goes alone.
ARGUMENTS = {
    "acquire": {"resource", "idempotency_key", *_COMMON_KEYS},
    "acquire_inference": {"hash", "model", "api", "priority", *_COMMON_KEYS},
    "admission_status": {"id"},
    "release": {"id", "token", "state", "error", "result", "usage"},
}


class _Batch:
    def __init__(self, previous_emptied: Flag | None) -> None:
        self.previous_emptied = previous_emptied
        self.open = previous_emptied is not None
        self.calls: dict[int, tuple[Call, Row]] = {}
        self.done = Flag()
        self.emptied = Flag()
        """All of its callers have gone on, and so had their chance to join the next batch."""
        # What came of it. With neither, its sender was interrupted.
        self.answers: dict[int, Row] | None = None
        self.error: CoordinatorError | None = None


class Coalescer:
    """Stands in front of a pool, for threads or for coroutines."""

    def __init__(self, pool: Pool, retry_for: float) -> None:
        self._pool = pool
        self._retry_for = retry_for
        self._lock = threading.RLock()
        self._latest: dict[str | None, _Batch] = {}

    def run(self, operation: Operation) -> list[Row]:
        if call := _shareable(operation):
            return drive(self._share(call), self._pool.run)
        return self._pool.run(operation)

    async def arun(self, operation: Operation) -> list[Row]:
        if call := _shareable(operation):
            return await adrive(self._share(call), self._pool.arun)
        return await self._pool.arun(operation)

    def _share(self, call: Call) -> Generator[Call | Wait, Any, list[Row]]:
        until = time.monotonic() + (self._retry_for if call.retry_for is None else call.retry_for)
        while entry := _entry(call):
            batch, is_sender = None, False
            try:
                with self._lock:
                    batch = self._latest.get(call.group)
                    if not (batch and batch.open and len(batch.calls) < MAX_CALLS):
                        batch, is_sender = _Batch(batch.emptied if batch else None), True
                        self._latest[call.group] = batch
                    batch.calls[id(call)] = call, entry
                if not is_sender:
                    yield Wait(batch.done)
                else:
                    if batch.previous_emptied:
                        yield Wait(batch.previous_emptied, _MAX_WAIT_FOR_PREVIOUS)
                    with self._lock:
                        batch.open, members = False, list(batch.calls.values())
                    if len(members) == 1:
                        call.retry_for = max(until - time.monotonic(), 0)
                        return (yield call)  # type: ignore[no-any-return]
                    yield from _send(batch, members)
            finally:
                if batch:
                    self._leave(batch, call, is_sender)

            if batch.answers and (row := batch.answers.get(id(call))):
                return [row]
            if isinstance(batch.error, ResourceLocked) or (
                isinstance(batch.error, DatabaseUnavailable) and time.monotonic() >= until
            ):
                raise type(batch.error)(str(batch.error)) from batch.error
            if batch.error or batch.answers is not None:
                break
        call.retry_for = max(until - time.monotonic(), 0)
        return (yield call)  # type: ignore[no-any-return]

    def _leave(self, batch: _Batch, call: Call, is_sender: bool) -> None:
        with self._lock:
            batch.calls.pop(id(call), None)
            if is_sender:
                batch.open = False
            emptied = not batch.calls
            if emptied and self._latest.get(call.group) is batch:
                del self._latest[call.group]
        if is_sender:
            batch.done.set()
        if emptied:
            batch.emptied.set()


def _send(batch: _Batch, members: list[tuple[Call, Row]]) -> Generator[Call, list[Row], None]:
    entries = json.dumps([entry for _, entry in members], ensure_ascii=False)
    shared = Call(FUNCTION, {"calls": Json(entries)}, retry_for=0)
    for call, _ in members:
        call.sent += 1
    actor = acting_for.set(None)
    try:
        rows = yield shared
    except CoordinatorError as error:
        batch.error = error
        for call, _ in members:
            call.sent += shared.sent - 1
        return
    finally:
        acting_for.reset(actor)
    answers = {}
    for row in rows:
        call, _ = members[row.pop("n") - 1]
        is_release = call.function == "release"
        answers[id(call)] = {key: row[key] for key in ("status", "details")} if is_release else row
    batch.answers = answers


def _shareable(operation: Operation) -> Call | None:
    if isinstance(operation, Call) and operation.group is not None:
        return operation if operation.function in ARGUMENTS else None
    return None


def _entry(call: Call) -> Row | None:
    """The call as an element of the list, unless it is unusual, large, or not safe to repeat."""
    known, arguments = ARGUMENTS[call.function], {}
    for name, value in call.arguments.items():
        if value is not None:
            text = as_text(name, value)
            if name not in known or len(text) > _MAX_ARGUMENT_BYTES:
                return None
            arguments[name] = value if type(value) is int else text.decode()
    if "call_id" in known and "call_id" not in arguments:
        return None
    return {"function": call.function, "arguments": arguments}
