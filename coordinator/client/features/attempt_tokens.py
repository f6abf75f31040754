"""Attempt tokens. The secret is made here, and only its hash ever reaches the database."""

import hashlib
import secrets
from datetime import datetime

from coordinator.client.core import Core
from coordinator.client.plans import Plan, one
from coordinator.db.operations import Call
from coordinator.errors import NotAuthorized, Unauthenticated
from coordinator.records import Record

ATTEMPT_PREFIX = "co_at_"


class Authority(Record):
    """What one attempt of a job may do."""

    __slots__ = ()

    id: int
    token: int
    attempt: int
    task: str
    tenant: str | None
    capabilities: list[str]
    secrets: list[str]
    """Those that it may resolve: none without the capability `secret.resolve`."""
    expires_at: datetime | None

    def require(self, capability: str) -> None:
        """Raise `NotAuthorized` unless the job has exactly this capability."""
        if capability not in self.capabilities:
            raise NotAuthorized(f"job {self.id} lacks the capability {capability!r}")

    def require_secret(self, name: str) -> None:
        """Raise `NotAuthorized` unless the job may resolve this secret."""
        self.require("secret.resolve")
        if name not in self.secrets:
            raise NotAuthorized(f"job {self.id} does not list the secret {name!r}")


def new_secret() -> str:
    return ATTEMPT_PREFIX + secrets.token_urlsafe(32)


def digest(secret: str) -> str:
    """As PostgreSQL reads a bytea."""
    return r"\x" + hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue(id: int, token: int) -> Plan[str]:
    secret = new_secret()
    yield Call("issue_attempt_token", {"id": id, "token": token, "hash": digest(secret)})
    return secret


def job_authority(id: int, token: int, **facts: object) -> Plan[Authority]:
    row = yield from one(Call("job_authority", {"id": id, "token": token}))
    return Authority({"id": id, "token": token, **facts, **row})


def authority(core: Core, attempt_token: str) -> Plan[Authority]:
    """What the attempt behind a token may do. Raises `Unauthenticated` once its lease is gone."""
    rows = yield Call("attempt_authority", {"hash": digest(str(attempt_token))})
    if not rows:
        raise Unauthenticated("the attempt token is unknown, or its lease has ended")
    return Authority(rows[0])
