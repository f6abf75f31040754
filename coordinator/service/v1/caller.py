"""Who is calling /v1: an operator, a workspace's client, or one attempt of a job."""

import hashlib
import json
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from coordinator.client.authority import ATTEMPT_PREFIX, digest
from coordinator.db.hiding import hiding_payloads
from coordinator.db.operations import Call, Row
from coordinator.service.auth import Allow, Principal, anyone
from coordinator.service.backend import Backend, backend_of
from coordinator.service.errors import ApiError

_NAME_LENGTH = 255


@dataclass(frozen=True, slots=True)
class Caller:
    db: Backend
    realm: str
    """Shared by a workspace's tokens, so that one can take over from another."""
    tenant: str | None
    attempt: Row | None = None
    """A row of `attempt_authority`."""
    read_only: bool = False
    has_ceiling: bool = False
    """Its token has a `max_priority`, which only the inference gateway applies."""
    suspended: bool = False

    @property
    def confined(self) -> bool:
        return self.tenant is not None or self.attempt is not None

    @property
    def owner_prefix(self) -> str:
        """`http:` has its notifications sent to every server."""
        return f"http:v1:{self.realm}:"

    def owner(self, name: str) -> str:
        """The name under which the database knows one of this realm's processes."""
        return _fitted(self.owner_prefix + name)

    def reservation(self, name: str) -> str:
        """Tenants can share a budget, and must not meet each other's reservation ids in it."""
        return _fitted(f"{json.dumps(self.tenant, ensure_ascii=False)}/{name}") if name else name


def _fitted(name: str) -> str:
    if len(name) <= _NAME_LENGTH:
        return name
    return name[: _NAME_LENGTH - 64] + hashlib.sha256(name.encode()).hexdigest()


class AllowAttempts(Allow):
    """Also lets attempt tokens through, and gives a `Caller`."""

    async def __call__(self, request: Request) -> Caller:  # type: ignore[override]
        db = await backend_of(request)
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret.startswith(ATTEMPT_PREFIX):
            return await _caller_of(db, await super().__call__(request))
        hiding_payloads.set(False)
        found = await db.run(Call("attempt_authority", {"hash": digest(secret)}))
        if not found or "attempt" not in self.kinds:
            raise ApiError(401, "unauthorized")
        await anyone(request)
        [attempt] = found
        return Caller(db, f"job-{attempt['id']}-{attempt['token']}", attempt["tenant"], attempt)


async def _caller_of(db: Backend, who: Principal) -> Caller:
    realm = who.workspace_id.hex if who.workspace_id else "installation"
    if who.kind == "lease":
        leases = await db.run(Call("attempt_authority", {"hash": digest(who.secret)}))
        if not leases:
            raise ApiError(401, "unauthorized")
        return Caller(db, realm, who.workspace, leases[0])
    observer = who.settings.get("role") == "admin-observer"
    has_ceiling = "max_priority" in who.settings
    return Caller(
        db,
        realm,
        who.workspace,
        read_only=observer,
        has_ceiling=has_ceiling,
        suspended=who.suspended,
    )


Anybody = Annotated[Caller, Depends(AllowAttempts("client", "operator", "attempt"))]
Person = Annotated[Caller, Depends(AllowAttempts("client", "operator"))]
Operator = Annotated[Caller, Depends(AllowAttempts("operator"))]
Attempt = Annotated[Caller, Depends(AllowAttempts("attempt"))]
Holder = Annotated[Caller, Depends(AllowAttempts("client", "operator", "attempt", "lease"))]
