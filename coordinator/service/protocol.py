"""What the routes of the provisioner and runner protocol share."""

from typing import Annotated, Any
from uuid import uuid4

from fastapi import Header, Path
from fastapi.routing import APIRoute
from pydantic import BaseModel

from coordinator.db.jsontext import Json, encode
from coordinator.runners.wire import UUID_PATTERN

LONGEST_WAIT = 30
DEMAND_TOPIC = "http:demand"

PathId = Annotated[str, Path(pattern=UUID_PATTERN)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=256,
        description="With the same key, a call whose answer was lost can be made again.",
    ),
]


class ProtocolRoute(APIRoute):
    """Leaves out what an answer does not set, since clients refuse null for an optional key."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["response_model_exclude_unset"] = True
        super().__init__(*args, **options)


def call_key(given: str | None) -> str:
    """A call always has a key, since the server itself repeats one whose answer it lost."""
    return given or uuid4().hex


def as_json(what: str, value: BaseModel | list[Any] | dict[str, Any] | None) -> Json | None:
    """Part of a request's body, as the argument of a SQL function."""
    return None if value is None else encode(_plain(value), what, None)


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True, by_alias=True)
    return [_plain(item) for item in value] if isinstance(value, list) else value
