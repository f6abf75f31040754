"""A step under a shared key: claim its receipt or wait for it, keep it, and finish it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from coordinator.client.groups import leaves
from coordinator.client.plans import Emit, Plan, Stream, Wait, one
from coordinator.db.jsontext import Json, decode
from coordinator.db.operations import Call, Row
from coordinator.db.waiting import Flag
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
from coordinator.worker.outcomes import Outcome, describe

if TYPE_CHECKING:
    from coordinator.worker.job import RunningJob
    from coordinator.worker.journal import Journal, Work

Scope = str | Callable[[], str | None] | None

_SAFETY_POLL_SECONDS = 5.0
_DEAF_POLL_SECONDS = 0.25  # while notifications do not arrive
_TAKEN_OVER = Outcome("interrupted", "another job took over a step's receipt", "lease_expired")


@dataclass(slots=True)
class SharedStep:
    job: "RunningJob"
    journal: "Journal"
    name: str
    key: Json
    scope: Scope
    force: bool
    stale_after: float | None
    wait: float

    def run(self, work: "Work") -> Stream[None]:
        """Do the work, once more if the credential changes under it."""
        try:
            yield from self._run_once(work)
        except ScopeChanged:
            yield from self._run_once(work)

    def _run_once(self, work: "Work") -> Stream[None]:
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
        fence = self.journal.fence | {"receipt": claim["receipt"], "lease": claim["lease"]}
        try:
            with self._renewing(fence):
                self._check_scope(scope)
                self.journal.check_may_start(self.job)
                yield Emit(None)
                if work.error is None or isinstance(work.error, Exception):
                    self._check_scope(scope)
                output = work.encoded(self.name)
            yield from self.journal.save(self.name, output, fence)
        except GeneratorExit:
            raise
        except BaseException as error:
            with contextlib.suppress(CoordinatorError):  # the receipt ends with the attempt anyway
                yield _ending(error, fence)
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
        runtime = self.job._core.runtime
        arguments = self.journal.fence | {
            "operation": self.name,
            "key": self.key,
            "scope": scope,
            "force": self.force,
            "stale_after": None if self.stale_after is None else f"{self.stale_after:f} seconds",
            "lease_ttl": f"{self._lease_ttl:f} seconds",
            "owner": runtime.owner,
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
                if changed not in runtime.receipt_waiters:
                    # Ask again at once, since the holder may have finished just before this.
                    runtime.receipt_waiters[changed] = claim["receipt"]
                    self.journal.waits.add(changed)
                    runtime.start_listening()
                    continue
                self.job.raise_if_stopping()
                poll = _SAFETY_POLL_SECONDS if runtime.listener.listening else _DEAF_POLL_SECONDS
                lapse = max(claim["details"]["wake_in"], _DEAF_POLL_SECONDS)
                yield Wait(changed, min(left, poll, lapse))
                changed.clear()
        finally:
            runtime.receipt_waiters.pop(changed, None)
            self.journal.waits.discard(changed)
        return claim

    @property
    def _lease_ttl(self) -> float:
        return min(float(self.job._grant.get("lease_ttl") or 60), 60)

    @contextlib.contextmanager
    def _renewing(self, fence: dict[str, Any]) -> Iterator[None]:
        runtime, finished = self.job._core.runtime, Flag()

        async def heartbeat() -> None:
            pause = self._lease_ttl / 3
            while not await finished.await_set(pause):
                pause = self._lease_ttl / 3
                try:
                    call = Call("heartbeat_receipt", fence, patience=0, silence=max(pause, 1))
                    [row] = await runtime.upkeep.arun(call)
                except CoordinatorError:
                    pause /= 4
                    continue
                if row["status"] != "renewed" and not finished.is_set:
                    self.job._stop(_TAKEN_OVER)
                    return

        runtime.background.errand(heartbeat)
        try:
            yield
        finally:
            finished.set()


def _ending(error: BaseException, fence: dict[str, Any]) -> Call:
    """Only what the work itself raised says anything about the key."""
    failures = [
        each
        for each in leaves(error)
        if isinstance(each, Exception)
        and not isinstance(each, ScopeChanged | JobStopped | LeaseLost)
    ]
    if not failures:
        return Call("skip_receipt", fence, patience=0)
    error = next((each for each in failures if isinstance(each, PermanentFailure)), failures[0])
    failure = {
        "error": describe(error).partition("\n\n")[0],
        "kind": error.cause if isinstance(error, JobError) else type(error).__name__,
        "retryable": not isinstance(error, PermanentFailure),
    }
    return Call("fail_receipt", fence | failure)
