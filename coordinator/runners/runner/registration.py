"""How a runner gets a session, and jobs under it."""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from coordinator.db.http.session import Refused, Request, Session, TokenLapsed
from coordinator.errors import DatabaseUnavailable, Unauthenticated
from coordinator.runners.runner.presence import stay_present
from coordinator.runners.token_file import TokenFile

log = logging.getLogger("coordinator.runner")

_CLAIM = "runners/jobs/request"
_LONGEST_WAIT = 30
_HEARTBEAT_SECONDS = 10
# A managed runner costs money, and is easily replaced. A manual one waits for ever.
_MANAGED_RETRY_FOR = 300.0


class CleanExit(Exception):
    """The runner should exit, and that is no failure: it is stopped, or no longer needed."""


@dataclass(frozen=True)
class Claim:
    job_id: str
    lease_token: str = field(repr=False)
    asked_at: float
    """The lease began no earlier than this `time.monotonic()`."""


class Registration:
    """A managed runner's secret is a bootstrap token, a manual one's a registration token."""

    def __init__(
        self,
        url: str,
        token: TokenFile,
        labels: Sequence[str],
        host: str,
        *,
        provider_kind: str | None,
    ) -> None:
        self.managed = provider_kind is not None
        self._provider_kind = provider_kind
        self._token = token
        self._host = host
        self._labels = list(labels)
        self._session = Session(url, None if self.managed else token.secret, 2)
        self._retry_for = _MANAGED_RETRY_FOR if self.managed else math.inf
        self._claim_key = _new_key()
        self._unanswered_since: float | None = None

    async def open_session(self) -> None:
        """Returns once this runner may claim. A managed one waits here for a workspace."""
        if self.managed:
            await self._enrol()
        else:
            await self._register(self._token.secret, 0)  # more likely a wrong URL than an outage

    async def claim(self, seconds: float) -> Claim | None:
        """The next job, if one comes within that time."""
        deadline, wait, outage_since = time.monotonic() + seconds, 0, None
        while True:
            try:
                if claim := await self._ask_for_job(wait):
                    return claim
                outage_since = None
            except DatabaseUnavailable as error:
                if outage_since is None:
                    outage_since = time.monotonic()
                    log.warning("%s; will keep trying", error)
                elif time.monotonic() - outage_since > self._retry_for:
                    raise
                await asyncio.sleep(random.uniform(0.25, 0.5))
                continue  # past the deadline too: the lost answer may have held a job
            except Unauthenticated:
                if self.managed:
                    raise CleanExit("its session has ended") from None
                await self._register_again()
            except Refused as error:
                raise CleanExit(error.code) from None
            if (left := deadline - time.monotonic()) <= 0:
                return None
            wait = math.ceil(min(left, _HEARTBEAT_SECONDS if self.managed else _LONGEST_WAIT))

    async def unanswered_claim(self) -> Claim | None:
        """The job, if any, that was granted just as `claim` was cancelled."""
        with contextlib.suppress(DatabaseUnavailable, Unauthenticated, Refused):
            return None if self._unanswered_since is None else await self._ask_for_job(0)
        return None

    def close(self) -> None:
        self._session.close()

    async def _ask_for_job(self, wait: int) -> Claim | None:
        self._unanswered_since = asked_at = self._unanswered_since or time.monotonic()
        path = f"{_CLAIM}?wait_seconds={wait}"
        request = Request("POST", path, headers=self._claim_key, timeout=wait + 15)
        answer = await (self._session.apoll if wait else self._session.asend)(request)
        self._claim_key, self._unanswered_since = _new_key(), None
        return Claim(answer["job_id"], answer["lease_token"], asked_at) if answer else None

    async def _enrol(self) -> None:
        try:
            booted = await self._post(
                "runner-enrollment/exchange?presence=true", bootstrap_token=self._token.secret
            )
        except Unauthenticated:
            raise Unauthenticated("the bootstrap token is unknown, used or expired") from None
        if secret := booted.get("presence_token"):
            stay_present(self._session.url, secret)
        self._session.token = booted["control_session_token"]
        try:
            answer = await self._post(
                "runner-control/enrollment",
                labels=self._labels,
                provider_kind=self._provider_kind,
                protocol_version="1",
            )
            activation = answer["activation_token"]
            while True:
                activation = activation or await self._await_activation()
                try:
                    return await self._register(activation, self._retry_for)
                except Unauthenticated:  # it was slow, and the assignment was taken back
                    activation, self._session.token = None, booted["control_session_token"]
                    await self._post("runner-control/heartbeat")
                    await asyncio.sleep(1)
        except (Unauthenticated, Refused):
            raise CleanExit("its control session has ended") from None

    async def _await_activation(self) -> str:
        poll = f"runner-control/assignment?wait_seconds={_HEARTBEAT_SECONDS}"
        while True:
            await self._post("runner-control/heartbeat")
            answer = await self._session.asend(
                Request("GET", poll, timeout=30, retry_for=self._retry_for)
            )
            if answer["activation_token"]:
                return str(answer["activation_token"])

    async def _register_again(self) -> None:
        """If its secret has been replaced, the new one may reach the file only later."""
        warned = False
        while True:
            try:
                return await self._register(self._token.reread(), self._retry_for)
            except TokenLapsed as error:
                if error.revoked or not self._token.path:
                    raise
                if not warned:
                    log.warning("%s; waiting for a new one in %s", error, self._token.path)
                warned = True
                await asyncio.sleep(1)

    async def _register(self, secret: str, retry_for: float) -> None:
        self._session.token = secret
        body = {"labels": self._labels, "host": self._host}
        answer = await self._session.apost(
            "runners/register", body, headers=_new_key(), retry_for=retry_for
        )
        self._session.token = answer["session_token"]
        log.info("registered with the labels %s", ", ".join(self._labels))

    async def _post(self, path: str, **body: Any) -> Any:
        return await self._session.apost(
            path, body or None, headers=_new_key(), retry_for=self._retry_for
        )


def _new_key() -> dict[str, str]:
    """With it, a call whose answer was lost gets the same answer again."""
    return {"idempotency-key": uuid4().hex}
