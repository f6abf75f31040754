"""Who is calling /v1: an operator, a workspace's client, or one attempt of a job."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from coordinator.client.features.attempt_tokens import ATTEMPT_PREFIX, digest
from coordinator.db.operations import Call, Row
from coordinator.db.postgres.statements import hiding_payloads
from coordinator.service.auth import Allow, Principal, anyone, bearer
from coordinator.service.backend import Backend, backend_of
from coordinator.service.errors import ApiError

_NAME_LENGTH = 255


@dataclass(frozen=True, slots=True)
class Caller:
    db: Backend
    namespace: str
    """Shared by a workspace's tokens, so that one can take over from another."""
    tenant: str | None
    attempt: Row | None = None
    """A row of `attempt_authority`."""
    is_operator: bool = False
    read_only: bool = False
    has_max_priority: bool = False
    """Only the inference gateway applies that setting of a token."""
    suspended: bool = False
    token_id: object = None
    budgeted_id: object = None
    """Its token, or the one that asked for its attempt's token, if that carries a budget."""

    @property
    def confined(self) -> bool:
        return self.tenant is not None or self.attempt is not None

    @property
    def description(self) -> str:
        return f"job {self.attempt['id']}" if self.attempt else f"token {self.token_id}"

    @property
    def owner_prefix(self) -> str:
        """`http:` has its notifications sent to every server."""
        return f"http:v1:{self.namespace}:"

    def owner(self, name: str) -> str:
        """The name under which the database knows one of this namespace's processes."""
        return _shorten(self.owner_prefix + name)

    def reservation(self, name: str) -> str:
        """Tenants can share a budget, and must not meet each other's reservation ids in it."""
        return _shorten(f"{json.dumps(self.tenant, ensure_ascii=False)}/{name}") if name else name


def _shorten(name: str) -> str:
    if len(name) <= _NAME_LENGTH:
        return name
    return name[: _NAME_LENGTH - 64] + hashlib.sha256(name.encode()).hexdigest()


class AllowAttempts(Allow):
    """Also lets attempt tokens through, and gives a `Caller`."""

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        db, secret = await backend_of(request), bearer(request)
        if not secret.startswith(ATTEMPT_PREFIX):
            return await _caller_of(db, await super().__call__(request))
        if "attempt" not in self.kinds:
            raise ApiError(401, "unauthorized")
        hiding_payloads.set(False)
        attempt = await _attempt_of(db, secret)
        await anyone(request)  # a bad body is reported after a bad token
        return _acting_for(db, f"job-{attempt['id']}-{attempt['token']}", attempt)


async def _attempt_of(db: Backend, secret: str) -> Row:
    if found := await db.run(Call("attempt_authority", {"hash": digest(secret)})):
        return found[0]
    raise ApiError(401, "unauthorized")


def _acting_for(db: Backend, namespace: str, attempt: Row) -> Caller:
    issuer = attempt["details"].get("issued_by")
    return Caller(db, namespace, attempt["tenant"], attempt, budgeted_id=issuer)


async def _caller_of(db: Backend, who: Principal) -> Caller:
    namespace = who.workspace_id.hex if who.workspace_id else "installation"
    if who.kind == "lease":
        return _acting_for(db, namespace, await _attempt_of(db, who.secret))
    return Caller(
        db,
        namespace,
        who.workspace,
        is_operator=who.kind == "operator",
        read_only=who.settings.get("role") == "admin-observer",
        has_max_priority="max_priority" in who.settings,
        suspended=who.suspended,
        token_id=who.token_id,
        budgeted_id=who.budgeted_id,
    )


AnyCaller = Annotated[Caller, Depends(AllowAttempts("client", "operator", "attempt"))]
ClientCaller = Annotated[Caller, Depends(AllowAttempts("client", "operator"))]
OperatorCaller = Annotated[Caller, Depends(AllowAttempts("operator"))]
Attempt = Annotated[Caller, Depends(AllowAttempts("attempt"))]
LeaseHolder = Annotated[Caller, Depends(AllowAttempts("client", "operator", "attempt", "lease"))]
