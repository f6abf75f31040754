"""Attempt tokens: making one, and learning what one may do."""

from datetime import datetime
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from coordinator.client.features.attempt_tokens import digest, new_secret
from coordinator.db.operations import Row
from coordinator.service.errors import ApiError
from coordinator.service.v1.access import call
from coordinator.service.v1.caller import Attempt, Caller, LeaseHolder
from coordinator.service.v1.common import Body, Id

router = APIRouter(tags=["authority"])


class Fenced(Body):
    """Names the lease that a call is made under. A job's own tokens may leave both out."""

    id: Id | None = None
    token: Id | None = None

    def under_lease(self, caller: Caller) -> dict[str, Any]:
        """The fields as a SQL function's arguments."""
        if self.id is not None and self.token is not None:
            return self.model_dump()
        if caller.attempt and self.id is None and self.token is None:
            return self.model_dump() | {key: caller.attempt[key] for key in ("id", "token")}
        raise ApiError(400, "validation-error", "[body] give the lease's id and token")


class AttemptToken(BaseModel):
    secret: str = Field(description="Shown once. It works until the attempt's lease ends.")


class Authority(BaseModel):
    id: int
    token: int = Field(description="The fencing token.")
    attempt: int
    task: str
    tenant: str | None
    capabilities: list[str]
    secrets: list[str] = Field(description="Those that it may resolve.")
    expires_at: datetime = Field(description="Unless the lease is renewed.")


@router.post("/attempt-tokens", status_code=201)
async def issue_attempt_token(caller: LeaseHolder, body: Fenced) -> AttemptToken:
    """Make a token that acts for a running attempt. A runner calls this with its lease token."""
    secret = new_secret()
    await call(caller, "issue_attempt_token", **body.under_lease(caller), hash=digest(secret))
    return AttemptToken(secret=secret)


@router.get("/authority", response_model=Authority)
async def authority(caller: Attempt) -> Row | None:
    """What the attempt token in the request may do. A host application checks one with this."""
    return caller.attempt
