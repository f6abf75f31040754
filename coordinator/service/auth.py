"""Bearer tokens. Every route says who may call it, by depending on an `Allow` or on `anyone`."""

import hashlib
from dataclasses import dataclass, field
from typing import Annotated, Any
from uuid import UUID

from fastapi import Depends, Request
from fastapi.openapi.models import HTTPBearer
from fastapi.security.base import SecurityBase

from coordinator.db.operations import Row
from coordinator.db.postgres.statements import acting_for, hiding_payloads
from coordinator.service.backend import Backend, backend_of
from coordinator.service.errors import ApiError

_ROLES = ("admin-observer", "admin-operator", "admin-owner")


@dataclass(frozen=True, slots=True)
class Principal:
    kind: str
    token_id: UUID
    workspace: str | None
    """The tenant that it is confined to. None: the whole installation."""
    workspace_id: UUID | None
    subject: UUID | None
    """The instance, session or execution that a short-lived token speaks for."""
    settings: dict[str, Any]
    suspended: bool
    secret: str = field(repr=False)

    @property
    def budgeted_id(self) -> UUID | None:
        """Its id, if it carries a budget."""
        return self.token_id if "budget" in self.settings else None

    def require(self, role: str) -> None:
        """Refuse an operator whose token was given a lower role."""
        if _ROLES.index(self.settings.get("role", _ROLES[-1])) < _ROLES.index(role):
            raise ApiError(403, "forbidden", details={"required_role": role})


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


async def authenticate(
    backend: Backend, secret: str, kinds: frozenset[str], lapsed: bool = False
) -> Principal:
    token = await backend.row("authenticate", hash=hash_of(secret))
    if token["kind"] not in kinds:
        raise ApiError(401, "unauthorized")
    if token["status"] != "active" and not lapsed:
        raise ApiError(401, _why_unusable(token))
    state = token["details"]["workspace_state"]
    if state == "deleted" and not lapsed:
        raise ApiError(403, "workspace-inactive")
    if token["kind"] == "operator":  # the only kind that changes settings
        acting_for.set(f"token {token['details']['name'] or token['id']}")
    settings = token["settings"]
    hiding_payloads.set(settings.get("role") == "admin-observer" and not settings.get("payloads"))
    return Principal(
        kind=token["kind"],
        token_id=token["id"],
        workspace=token["workspace"],
        workspace_id=token["workspace_id"],
        subject=token["subject"],
        settings=settings,
        suspended=state == "suspended",
        secret=secret,
    )


def _why_unusable(token: Row) -> str:
    if token["kind"] == "provisioner":
        return f"provisioner-token-{token['status']}"
    if token["kind"] == "runner":
        expired = token["details"]["expired"]
        return "registration-token-expired" if expired else "manual-registration-token-revoked"
    return "unauthorized"


class Allow(SecurityBase):
    """A dependency that lets these kinds of token through, and gives the `Principal`."""

    model = HTTPBearer()
    scheme_name = "token"

    def __init__(self, *kinds: str, lapsed: bool = False) -> None:
        self.kinds = frozenset(kinds)
        self._lapsed = lapsed  # also one that is expired or revoked

    async def __call__(self, request: Request) -> Principal:
        backend = await backend_of(request)
        principal = await authenticate(backend, bearer(request), self.kinds, self._lapsed)
        await anyone(request)  # a bad body is reported after a bad token
        return principal


def bearer(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret:
        raise ApiError(401, "unauthorized")
    return secret


async def anyone(request: Request) -> None:
    """The dependency of a route that needs no token. It only raises a bad body's error."""
    if error := getattr(request.state, "body_error", None):
        raise error


Operator = Annotated[Principal, Depends(Allow("operator"))]
ClientOrOperator = Annotated[Principal, Depends(Allow("client", "operator"))]


async def _of_installation(principal: Operator) -> Principal:
    if principal.workspace is not None:
        why = "this shows every tenant, so it takes an operator token without a workspace"
        raise ApiError(403, "forbidden", why)
    return principal


InstallationOperator = Annotated[Principal, Depends(_of_installation)]
