"""Writes that many handlers make at once, sent from the client's background thread.

There they need no event loop of the caller's, and a handler that is cancelled cannot cut off a
write that others share.
"""

import asyncio
import contextlib
import threading
import weakref
from collections import deque
from typing import Any

from coordinator.client.core import Core
from coordinator.client.plans import Plan
from coordinator.client.state import ClientState
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import ClientClosed, CoordinatorError

_BATCH_STEPS = 5_000
_BATCH_BYTES = 8 << 20
_PROGRESS_SECONDS = 0.5


class _Batch:
    def __init__(self) -> None:
        self.steps: list[str] = []
        self.size = 0
        self.answered = Flag()
        self.refused: dict[int, Row] = {}
        self.error: Exception | None = None


class Recorder:
    """Sends what it has as soon as its last call is back, so batches grow only under load."""

    def __init__(self, client: ClientState) -> None:
        self._background = client.background
        # Not the async callers' connection: a blocked event loop could be holding that.
        self._pool = client.calls
        self._lock = threading.Lock()
        self._batches: deque[_Batch] = deque()
        self._flushing = False
        self._progress: dict[int, dict[str, Any]] = {}
        self._sending_progress = False

    def add(self, step: str) -> tuple[_Batch, int]:
        with self._lock:
            batch = self._batches[-1] if self._batches else None
            if not batch or len(batch.steps) >= _BATCH_STEPS or batch.size >= _BATCH_BYTES:
                self._batches.append(batch := _Batch())
            batch.steps.append(step)
            batch.size += len(step.encode())
            if not self._flushing:
                self._flushing = True
                self._background.run_once(self._flush)
            return batch, len(batch.steps) - 1

    def add_progress(self, arguments: dict[str, Any]) -> None:
        """Have a progress report sent soon, unless a later one of the same job replaces it."""
        with self._lock:
            self._progress[arguments["id"]] = arguments
            if not self._sending_progress:
                self._sending_progress = True
                self._background.run_once(self._send_progress)

    async def _flush(self) -> None:
        while batch := self._next_batch():
            try:
                steps = Json(f"[{','.join(batch.steps)}]")
                [row] = await self._pool.arun(Call("record_steps", {"steps": steps}))
                batch.refused = {each["index"]: each for each in row["refused"]}
            except Exception as error:
                batch.error = error
            except asyncio.CancelledError:
                for unsent in (batch, *iter(self._next_batch, None)):
                    unsent.error = _closed()
                    unsent.answered.set()
                raise
            batch.answered.set()

    def _next_batch(self) -> _Batch | None:
        with self._lock:
            self._flushing = bool(self._batches)
            return self._batches.popleft() if self._batches else None

    async def _send_progress(self) -> None:
        while reports := self._next_progress():
            for arguments in reports.values():
                with contextlib.suppress(CoordinatorError):  # a report is only a hint
                    await self._pool.arun(Call("report_progress", arguments, retry_for=0))
            await asyncio.sleep(_PROGRESS_SECONDS)

    def _next_progress(self) -> dict[int, dict[str, Any]]:
        with self._lock:
            reports, self._progress = self._progress, {}
            self._sending_progress = bool(reports)
            return reports


_recorders: "weakref.WeakKeyDictionary[ClientState, Recorder]" = weakref.WeakKeyDictionary()


def recorder_of(client: ClientState) -> Recorder:
    return _recorders.get(client) or _recorders.setdefault(client, Recorder(client))


def record(core: Core, step: str) -> Plan[Row | None]:
    """Store one element of `record_steps`. Gives the refusal, if there is one."""
    client = core.client_state
    batch, index = recorder_of(client).add(step)
    if core.client_state is not client:  # closed meanwhile, so nothing may be left to send it
        raise _closed()
    yield Wait(batch.answered)
    if batch.error:
        raise batch.error
    return batch.refused.get(index)


def _closed() -> ClientClosed:
    return ClientClosed("the client was closed before the step was recorded")
