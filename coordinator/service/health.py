"""Routes about the service itself."""

from typing import Any, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel

from coordinator.db.operations import Call
from coordinator.service.auth import Allow, anyone
from coordinator.service.backend import Db

router = APIRouter(tags=["service"])


class Health(BaseModel):
    status: Literal["ok"]
    listening: bool
    listener_gaps: int
    listener_gap_seconds: float


@router.get("/healthz", dependencies=[Depends(anyone)])
async def health(db: Db) -> Health:
    """200 while the database answers, else 503. Without `listening`, long polls are slower."""
    await db.run(Call("schema_version", retry_for=0, timeout=db.database.brief_timeout))
    return Health(
        status="ok",
        listening=db.listener.listening,
        listener_gaps=db.listener.gaps,
        listener_gap_seconds=db.listener.gap_seconds,
    )


@router.get(
    "/openapi.json", dependencies=[Depends(Allow("operator", "client", "provisioner", "runner"))]
)
async def openapi(request: Request) -> dict[str, Any]:
    """This description."""
    description: dict[str, Any] = request.app.openapi()
    return description
