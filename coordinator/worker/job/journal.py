"""What one attempt knows of its job's recorded steps, and the plan of a step."""

import json
import threading
from collections.abc import Callable
from typing import Any

from coordinator.client.plans import Emit, Plan, Stream, one
from coordinator.db.jsontext import Json, decode, encode
from coordinator.db.operations import Call, Row
from coordinator.db.payloads import enclose
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import (
    CoordinatorError,
    InvalidArgument,
    InvalidResult,
    InvalidStep,
    JobError,
    LeaseLost,
)
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.attempt_calls import require_transaction
from coordinator.worker.job.recorder import record


class Work:
    """The outcome of a step's function. A plan emits to have its caller run that and fill this."""

    __slots__ = ("dump", "error", "value")

    def __init__(self, dump: Callable[[object, str], Json]) -> None:
        self.dump = dump
        self.value: Any = None
        self.error: BaseException | None = None

    def encoded(self, name: str) -> Json:
        """The value as JSON. Raises what the function raised."""
        if self.error is not None:
            try:
                raise self.error
            finally:
                self.error = None  # its traceback holds this frame, and the cycle would hold both
        return step_json(self.value, f"the result of step {name!r}", self.dump)


class Journal:
    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._opening = f'{{"id":{attempt.id},"token":{attempt.token}'
        self._used: dict[str, Work] = {}
        # A first attempt has nothing to replay, and so nothing to read.
        self._recorded: dict[str, Row] | None = {} if attempt.grant["attempt"] == 1 else None
        self._reading: Flag | None = None
        self._unsaved: str | None = None

    def run(self, name: str, work: Work, conn: Any) -> Stream[None]:
        if self._used.setdefault(name, work) is not work:
            raise InvalidStep(
                f"the step name {name!r} is used twice in one job: give each step its own, "
                'as in f"page-{number}"'
            )
        try:
            if self._recorded is None:
                yield from self._read()
            if self._recorded and (row := self._recorded.pop(name, None)):
                if row["details"].get("left_out"):
                    row = yield from one(
                        Call("recorded_steps", self.attempt.lease_args | {"step": name})
                    )
                work.value = row["result"]
                return
            self.check_may_start()
            if conn is not None:
                require_transaction(conn, "step")
            yield Emit(None)
            result = work.encoded(name)
        except BaseException:
            del self._used[name]  # nothing was recorded, so the handler may try it again
            raise
        if conn is None:
            yield from self.save(name, result)
        else:
            step = self.attempt.lease_args | {"name": name, "result": enclose(result)}
            yield Call("record_step", step, conn=conn)
        work.value = decode(result)

    def check_may_start(self) -> None:
        self.attempt.raise_if_stopping()
        if self._unsaved is not None:
            raise JobError(f"no further step runs in this attempt: {self._unsaved}")

    def save(self, name: str, result: Json, receipt: dict[str, Any] | None = None) -> Plan[None]:
        opening = json.dumps(receipt)[:-1] if receipt else self._opening
        step = f'{opening},"name":{json.dumps(name)},"result":{result}}}'
        try:
            refusal = yield from record(self.attempt.core, step)
            if refusal and refusal["status"] == "lease_lost":
                raise LeaseLost(f"step {name!r} was not recorded, because its lease was lost")
        except CoordinatorError as error:
            self._unsaved = f"step {name!r} could not be recorded ({error})"
            raise
        if refusal:
            raise InvalidStep(f"step {name!r}: {refusal['error']}")

    def _read(self) -> Plan[None]:
        """One read serves all the steps that start together."""
        while self._recorded is None:
            with _choosing_reader:
                others, self._reading = self._reading, self._reading or Flag()
                reading = self._reading
            if others:
                yield Wait(others)
                continue
            try:
                if self._recorded is None:
                    rows = yield Call("recorded_steps", self.attempt.lease_args)
                    self._recorded = {row["name"]: row for row in rows}
            finally:
                self._reading = None
                reading.set()


_choosing_reader = threading.Lock()


def step_json(value: object, what: str, dump: Callable[[object, str], Json] = encode) -> Json:
    try:
        return dump(value, what)
    except InvalidResult as error:
        raise InvalidStep(str(error)) from error
    except InvalidArgument as error:
        raise InvalidStep(str(error)) from None
