"""Lets ticket calls that are made at the same time share one call, and so a turn and a commit.

A call goes out at once, unless one of its group is out. Those that come meanwhile form a batch,
which the first of them sends when that call is back. Whatever the batch leaves unanswered is then
made alone, so each caller gets its own error. See sql/features/shared_calls.sql.
"""

import json
import threading
import time
from collections.abc import Generator
from typing import Any

from coordinator.db.jsontext import Json
from coordinator.db.operations import Call, Operation, Row
from coordinator.db.statements import acting_for, as_text
from coordinator.db.transport import Lane
from coordinator.db.waiting import Flag
from coordinator.errors import CoordinatorError, DatabaseUnavailable, ResourceLocked

FUNCTION = "exchange_tickets"
MOST_CALLS = 100
_MOST_TEXT = 4096
# A call that is out for longer probably waits for a lock, and the next need not wait with it.
_OVERDUE = 0.25
_CALLER = {"owner", "host", "attached", "options", "call_id"}
_ARGUMENTS = {
    "acquire": {"resource", "idempotency_key", *_CALLER},
    "acquire_inference": {"hash", "model", "api", "priority", *_CALLER},
    "admission_status": {"id"},
    "release": {"id", "token", "state", "error", "result", "usage"},
}

_Steps = Generator[Call | tuple[Flag, float | None], Any, list[Row]]


class _Batch:
    def __init__(self, after: Flag | None) -> None:
        self.after = after
        self.open = after is not None
        self.calls: dict[int, tuple[Call, Row]] = {}
        self.done = Flag()
        self.emptied = Flag()
        """All of its callers have gone on, and so had their chance to join the next batch."""
        # What came of it. With neither, its sender was interrupted.
        self.answers: dict[int, Row] | None = None
        self.error: CoordinatorError | None = None


class Sharing:
    """Stands in front of a lane, for threads or for coroutines."""

    def __init__(self, lane: Lane, patience: float) -> None:
        self._lane = lane
        self._patience = patience
        self._lock = threading.RLock()
        self._latest: dict[str | None, _Batch] = {}

    def run(self, operation: Operation) -> list[Row]:
        if not (call := _shareable(operation)):
            return self._lane.run(operation)
        steps = self._share(call)
        try:
            step = next(steps)
            while True:
                try:
                    result = self._lane.run(step) if isinstance(step, Call) else Flag.wait(*step)
                except CoordinatorError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    async def arun(self, operation: Operation) -> list[Row]:
        if not (call := _shareable(operation)):
            return await self._lane.arun(operation)
        steps = self._share(call)
        try:
            step = next(steps)
            while True:
                try:
                    result = await (
                        self._lane.arun(step) if isinstance(step, Call) else Flag.await_set(*step)
                    )
                except CoordinatorError as error:
                    step = steps.throw(error)
                else:
                    step = steps.send(result)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            steps.close()

    def _share(self, call: Call) -> _Steps:
        until = time.monotonic() + (self._patience if call.patience is None else call.patience)
        while entry := _entry(call):
            batch, leads = None, False
            try:
                with self._lock:
                    batch = self._latest.get(call.group)
                    if not (batch and batch.open and len(batch.calls) < MOST_CALLS):
                        batch, leads = _Batch(batch.emptied if batch else None), True
                        self._latest[call.group] = batch
                    batch.calls[id(call)] = call, entry
                if not leads:
                    yield batch.done, None
                else:
                    if batch.after:
                        yield batch.after, _OVERDUE
                    with self._lock:
                        batch.open, members = False, list(batch.calls.values())
                    if len(members) == 1:
                        call.patience = max(until - time.monotonic(), 0)
                        return (yield call)  # type: ignore[no-any-return]
                    yield from _send(batch, members)
            finally:
                if batch:
                    self._leave(batch, call, leads)

            if batch.answers and (row := batch.answers.get(id(call))):
                return [row]
            if isinstance(batch.error, ResourceLocked) or (
                isinstance(batch.error, DatabaseUnavailable) and time.monotonic() >= until
            ):
                raise type(batch.error)(str(batch.error)) from batch.error
            if batch.error or batch.answers is not None:
                break
        call.patience = max(until - time.monotonic(), 0)
        return (yield call)  # type: ignore[no-any-return]

    def _leave(self, batch: _Batch, call: Call, leads: bool) -> None:
        with self._lock:
            batch.calls.pop(id(call), None)
            if leads:
                batch.open = False
            emptied = not batch.calls
            if emptied and self._latest.get(call.group) is batch:
                del self._latest[call.group]
        if leads:
            batch.done.set()
        if emptied:
            batch.emptied.set()


def _send(batch: _Batch, members: list[tuple[Call, Row]]) -> Generator[Call, list[Row], None]:
    entries = json.dumps([entry for _, entry in members], ensure_ascii=False)
    shared = Call(FUNCTION, {"calls": Json(entries)}, patience=0)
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
        return operation if operation.function in _ARGUMENTS else None
    return None


def _entry(call: Call) -> Row | None:
    """The call as an element of the list, unless it is unusual, large, or not safe to repeat."""
    known, arguments = _ARGUMENTS[call.function], {}
    for name, value in call.arguments.items():
        if value is not None:
            text = as_text(name, value)
            if name not in known or len(text) > _MOST_TEXT:
                return None
            arguments[name] = value if type(value) is int else text.decode()
    if "call_id" in known and "call_id" not in arguments:
        return None
    return {"function": call.function, "arguments": arguments}
