"""A claimed job's calls to the service, and the thread that keeps its lease."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from coordinator.client.renewal import HeldLease
from coordinator.db.http.session import Refused, Request, Session
from coordinator.errors import (
    CoordinatorError,
    InvalidArgument,
    LeaseLost,
    Unauthenticated,
)
from coordinator.runners.runner.registration import Claim
from coordinator.worker.job.outcomes import Outcome, failed_for_good, report

log = logging.getLogger("coordinator.runner")

_FIRST_LEASE_SECONDS = 60.0  # all that the service promises until the first heartbeat
_HEARTBEAT_SECONDS = 3.0  # also how long a cancellation takes to arrive
_RETRY_FOR = 180.0

LEASE_ENDED = (Refused, Unauthenticated, LeaseLost)
"""How the service says that the lease has ended."""


class JobCalls:
    def __init__(self, url: str, claim: Claim) -> None:
        self.claim = claim
        self.session = Session(url, claim.lease_token, 3)
        self._path = f"runners/jobs/{claim.job_id}"

    def read(self) -> dict[str, Any]:
        grant: dict[str, Any] = self.session.send(Request("GET", self._path, retry_for=_RETRY_FOR))
        return grant

    def attempt_token(self) -> str:
        """For the job's own code, which the lease token would let keep the lease alive."""
        answer = self.session.send(Request("POST", "v1/attempt-tokens", {}, retry_for=_RETRY_FOR))
        return str(answer["secret"])

    def declare(self, defaults: dict[str, Any]) -> None:
        """Before the handler starts, so that they hold even if this machine then dies."""
        self.post("defaults", {"defaults": defaults}, retry_for=_RETRY_FOR)

    def post(self, action: str, body: Any = None, **settings: Any) -> Any:
        return self.session.send(Request("POST", f"{self._path}/{action}", body, **settings))

    def finish(self, outcome: Outcome) -> None:
        try:
            self.store(result_body(outcome))
        except InvalidArgument as error:
            self.store(result_body(failed_for_good(f"the outcome cannot be stored: {error}")))

    def store(self, body: dict[str, Any]) -> None:
        while self.post("result", body, retry_for=_RETRY_FOR)["status"] == "busy":
            time.sleep(0.1)


def give_back(url: str, job_id: str, lease_token: str, body: dict[str, Any]) -> None:
    """After the process had to end its handler: see `process.forced_exit`."""
    with contextlib.suppress(*LEASE_ENDED):
        JobCalls(url, Claim(job_id, lease_token, 0)).store(body)


def result_body(outcome: Outcome) -> dict[str, Any]:
    fields = json.loads(report(0, 0, outcome))
    del fields["id"], fields["token"]
    if "result" in fields:
        fields["result"] = outcome.result  # the service puts it in its envelope
    return {"state": "completed", **fields}


class RunnerLease(HeldLease):
    """Renewed from a thread of its own, which no handler can block."""

    def __init__(self, calls: JobCalls, grant: dict[str, Any]) -> None:
        first_ttl = min(grant["lease_ttl"], _FIRST_LEASE_SECONDS)
        super().__init__(grant["id"], grant["token"], first_ttl, calls.claim.asked_at)
        if grant["cancel"]:
            self.renew_at = 0.0  # to learn why
        self._calls = calls
        self._full_ttl = grant["lease_ttl"]
        self._woken = threading.Event()
        self._closed = False

    def start_renewing(self, on_change: Callable[[], None]) -> None:
        """If the claim was long in coming, first learn how long the lease holds."""
        while time.monotonic() >= self.renew_at and not self._lost:
            try:
                self._heartbeat(_RETRY_FOR, _HEARTBEAT_SECONDS)
            except LEASE_ENDED:
                self._lost = True
        threading.Thread(target=self._renew, args=[on_change], daemon=True).start()

    def renew_now(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def _renew(self, on_change: Callable[[], None]) -> None:
        pause = min(self.renew_at - time.monotonic(), _HEARTBEAT_SECONDS)
        while not self.lost:
            self._woken.wait(max(pause, 0))
            self._woken.clear()
            if self._closed:
                return
            try:
                self._heartbeat(0, max(min(self.ttl / 4, 15), 0.5))
                pause = min(self.renew_at - time.monotonic(), _HEARTBEAT_SECONDS)
            except LEASE_ENDED:
                self._lost = True
            except CoordinatorError as error:
                log.debug("job %d: cannot renew its lease: %s", self.id, error)
                pause = min(self.ttl / 20, 0.5)
            on_change()

    def _heartbeat(self, retry_for: float, timeout: float) -> None:
        since = time.monotonic()
        answer = self._calls.post("heartbeat", retry_for=retry_for, timeout=timeout)
        self._calls.session.token = answer["lease_token"]
        self.ttl = self._full_ttl
        self.extend(since, {"details": {"lease_ttl": answer.get("lease_ttl") or self.ttl}})
        if answer["cancel"]:
            self.stop_reason = answer.get("stop") or "cancelled"
