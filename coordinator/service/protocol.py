"""What the routes of the provisioner and runner protocol share.

The wire format is that of @shipfox/api-runners-dto 13.0.0. Unlike that protocol's own server:

- A reserved unit stops counting once its runner has claimed, so busy runners hide no new job.
- Idle runners are adopted whatever the slots and budget, fewest labels first, and never if silent.
- The end of a machine or of a job ends its lease at once, and other leases expire on time.
- Installation polls wait, and list machines to stop. Reconcile sees all a provisioner's machines.
- Workspaces take turns, and one more label is worth five minutes of waiting.
- Assigning to a reservation that has gone gives 409, not 404. Attaching a name again gives true.
- A managed session has only the labels that it enrolled with, and cannot claim once reported dead.
- Revoking a runner token stops its sessions' claims.
- An unknown key in the body that creates a token is refused.

Our additions are optional: the fields `boot`, `release_unfilled`, `maximum`, `problem` and `host`,
the routes that read a job and take its defaults, output and result, and those that rotate tokens.
"""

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
