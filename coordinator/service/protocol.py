"""What the routes of the provisioner and runner protocol share."""

from typing import Annotated, Any

from fastapi import Header, Path
from fastapi.routing import APIRoute
from pydantic import BaseModel

from coordinator.db.jsontext import Json, encode
from coordinator.runners.wire import UUID_PATTERN
from coordinator.service.errors import ApiError

LONGEST_WAIT = 30
DEMAND = "http:demand"

PathId = Annotated[str, Path(pattern=UUID_PATTERN)]
RetryKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=256,
        description="With the same key, a call whose answer was lost can be made again.",
    ),
]

# Any other refusal is a conflict with the present state.
_STATUSES = {
    "empty-runner-labels": 400,
    "invalid-cursor": 400,
    "runner-labels-reserved": 400,
    "provisioner-token-expired": 401,
    "provisioner-token-revoked": 401,
    "runner-bootstrap-token-invalid": 401,
    "unauthorized": 401,
    "forbidden": 403,
    "workspace-inactive": 403,
    "not-found": 404,
    "reservation-not-found": 404,
    "running-job-execution-not-found": 404,
    "cursor-expired": 410,
}


class ProtocolRoute(APIRoute):
    """Leaves out what an answer does not set, since clients refuse null for an optional key."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["response_model_exclude_unset"] = True
        super().__init__(*args, **options)


def accepted(answer: dict[str, Any]) -> Any:
    """Return what a SQL function of the protocol answered, or raise its refusal."""
    if code := answer.get("code"):
        raise ApiError(_STATUSES.get(code, 409), code, details=answer.get("details"))
    return answer


def as_json(what: str, value: BaseModel | list[Any] | dict[str, Any] | None) -> Json | None:
    """Part of a request's body, as the argument of a SQL function."""
    return None if value is None else encode(_plain(value), what, None)


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True, by_alias=True)
    return [_plain(item) for item in value] if isinstance(value, list) else value
