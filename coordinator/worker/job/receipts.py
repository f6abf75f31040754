"""A step under a shared key: claim its receipt or wait for it, keep it, and finish it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from coordinator.client.exception_groups import leaves
from coordinator.client.plans import Emit, Plan, Stream, one
from coordinator.db.jsontext import Json, decode
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Flag, Wait
from coordinator.errors import (
    CoordinatorError,
    InvalidStep,
    JobError,
    JobStopped,
    LeaseLost,
    PermanentFailure,
    ReceiptBusy,
    ReceiptFailed,
    ScopeChanged,
)
from coordinator.worker.job.journal import Journal, Work
from coordinator.worker.job.outcomes import Outcome, describe

Scope = str | Callable[[], str | None] | None

_SAFETY_POLL_SECONDS = 5.0
_QUICK_POLL_SECONDS = 0.25  # while notifications do not arrive
_TAKEN_OVER = Outcome("interrupted", "another job took over a step's receipt", "lease_expired")


@dataclass(slots=True)
class SharedStep:
    journal: Journal
    name: str
    key: Json
    scope: Scope
    force: bool
    stale_after: float | None
    wait: float

    def run(self, work: Work) -> Stream[None]:
        """Do the work, once more if the credential changes under it."""
        try:
            yield from self._run_once(work)
        except ScopeChanged:
            yield from self._run_once(work)

    def _run_once(self, work: Work) -> Stream[None]:
        scope = self._current_scope()
        claim = yield from self._claim(scope)
        if claim["status"] == "completed":
            work.value = claim["output"]
            return
        if claim["status"] == "failed":
            details = claim["details"]
            raise ReceiptFailed(
                f"step {self.name!r} has failed for good under this key: {details['error']}",
                cause=details["kind"] or "error",
            )
        receipt = self.journal.attempt.lease_args | {
            "receipt": claim["receipt"],
            "lease": claim["lease"],
        }
        try:
            with self._renewing(receipt):
                self._check_scope(scope)
                self.journal.check_may_start()
                yield Emit(None)
                if work.error is None or isinstance(work.error, Exception):
                    self._check_scope(scope)
                output = work.encoded(self.name)
            yield from self.journal.save(self.name, output, receipt)
        except GeneratorExit:
            raise
        except BaseException as error:
            with contextlib.suppress(CoordinatorError):  # the receipt ends with the attempt anyway
                yield _failure_call(error, receipt)
            raise
        work.value = decode(output)

    def _current_scope(self) -> str | None:
        scope = self.scope() if callable(self.scope) else self.scope
        if not isinstance(scope, str | None):
            raise InvalidStep(f"step {self.name!r}: scope must be text, not {type(scope).__name__}")
        return scope

    def _check_scope(self, claimed: str | None) -> None:
        if self._current_scope() != claimed:
            raise ScopeChanged(f"the credential scope of step {self.name!r} keeps changing")

    def _claim(self, scope: str | None) -> Plan[Row]:
        client = self.journal.attempt.core.client_state
        arguments = self.journal.attempt.lease_args | {
            "operation": self.name,
            "key": self.key,
            "scope": scope,
            "force": self.force,
            "stale_after": None if self.stale_after is None else f"{self.stale_after:f} seconds",
            "lease_ttl": f"{self._lease_ttl:f} seconds",
            "owner": client.owner,
            "remember": True,
            "call_id": uuid4(),
        }
        deadline, changed = time.monotonic() + self.wait, Flag()
        try:
            while (claim := (yield from one(Call("claim_receipt", arguments))))["status"] == "busy":
                if (left := deadline - time.monotonic()) <= 0:
                    raise ReceiptBusy(
                        f"step {self.name!r} waited {self.wait:g} s for job "
                        f"{claim['details']['holder']}, which is working on the same key"
                    )
                arguments["force"] = False  # what the holder is making is fresh
                if changed not in client.receipt_waiters:
                    # Ask again at once, since the holder may have finished just before this.
                    client.receipt_waiters[changed] = claim["receipt"]
                    self.journal.attempt.waits.add(changed)
                    client.start_listening()
                    continue
                self.journal.attempt.raise_if_stopping()
                poll = _SAFETY_POLL_SECONDS if client.listener.listening else _QUICK_POLL_SECONDS
                lapse = max(claim["details"]["wake_in"], _QUICK_POLL_SECONDS)
                yield Wait(changed, min(left, poll, lapse))
                changed.clear()
        finally:
            client.receipt_waiters.pop(changed, None)
            self.journal.attempt.waits.discard(changed)
        return claim

    @property
    def _lease_ttl(self) -> float:
        return min(float(self.journal.attempt.grant.get("lease_ttl") or 60), 60)

    @contextlib.contextmanager
    def _renewing(self, receipt: dict[str, Any]) -> Iterator[None]:
        client, finished = self.journal.attempt.core.client_state, Flag()

        async def heartbeat() -> None:
            pause = self._lease_ttl / 3
            while not await finished.await_set(pause):
                pause = self._lease_ttl / 3
                try:
                    call = Call("heartbeat_receipt", receipt, retry_for=0, timeout=max(pause, 1))
                    [row] = await client.background_calls.arun(call)
                except CoordinatorError:
                    pause /= 4
                    continue
                if row["status"] != "renewed" and not finished.is_set:
                    self.journal.attempt.stop(_TAKEN_OVER)
                    return

        client.background.run_once(heartbeat)
        try:
            yield
        finally:
            finished.set()


def _failure_call(error: BaseException, receipt: dict[str, Any]) -> Call:
    """Only what the work itself raised says anything about the key."""
    failures = [
        each
        for each in leaves(error)
        if isinstance(each, Exception)
        and not isinstance(each, ScopeChanged | JobStopped | LeaseLost)
    ]
    if not failures:
        return Call("skip_receipt", receipt, retry_for=0)
    error = next((each for each in failures if isinstance(each, PermanentFailure)), failures[0])
    failure = {
        "error": describe(error).partition("\n\n")[0],
        "kind": error.cause if isinstance(error, JobError) else type(error).__name__,
        "retryable": not isinstance(error, PermanentFailure),
    }
    return Call("fail_receipt", receipt | failure)
