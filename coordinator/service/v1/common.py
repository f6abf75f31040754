"""The bodies that several /v1 routes share."""

from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import uuid4

from fastapi import Depends, Header, Path, Query
from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from coordinator.errors import InvalidArgument

Name = Annotated[str, Field(min_length=1, max_length=255)]
Id = Annotated[int, Field(ge=0, le=2**53)]
RequestId = Annotated[int, Path(ge=0, le=2**53)]
Seconds = Annotated[float, Field(ge=0, le=2**31 - 1)]
Interval = Annotated[Seconds, PlainSerializer(lambda value: f"{value:f} seconds", return_type=str)]
"""Seconds that become an `interval` argument."""
# pydantic alone would read `2026` as seconds since 1970.
QueryTime = Annotated[AwareDatetime, BeforeValidator(datetime.fromisoformat)]
Amounts = dict[str, int | float]
WaitSeconds = Annotated[
    float, Query(ge=0, le=60, description="How long the answer may be held back for news.")
]


async def _call_id(
    idempotency_key: Annotated[
        str | None,
        Header(max_length=255, description="Makes this call safe to repeat for ten minutes."),
    ] = None,
) -> str:
    return idempotency_key or str(uuid4())


CallId = Annotated[str, Depends(_call_id)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class RequestBody(Body):
    priority: int | None = None
    interactive: bool | None = None
    tenant: Name | None = Field(None, description="A workspace's token can name only its own.")
    serial_key: Name | None = Field(None, description="Those with one key take turns, in order.")
    serial_limit: int | None = None
    weight: int | None = Field(None, description="Slots to take.")
    devices: float | None = Field(None, description="Or devices, under `slots_per_device`.")
    requires: list[str] | None = Field(None, description="Tags of its host; `a|b` is either.")
    preemptible: bool | None = Field(None, description="More urgent work may stop it.")
    stop_grace: Seconds | None = None
    lease_ttl: Seconds | None = None
    queue_timeout: Seconds | None = None
    metadata: dict[str, Any] | None = None
    options: dict[str, Any] = Field({}, description="Any other option of a request.")

    def all_options(self, *not_options: str) -> dict[str, Any]:
        named = self.model_dump(exclude={"options", *not_options}, exclude_none=True)
        if twice := [name for name in named if self.options.get(name) not in (None, named[name])]:
            raise InvalidArgument(f"{twice[0]} is given twice: as a field, and in options")
        return self.options | named


class Changes(Body):
    """What to change of a request that waits."""

    priority: int | None = None
    timeout: Seconds | None = None
    time_limit: Seconds | None = Field(None, description="The same as `timeout`.")
    run_at: str | None = Field(None, description="A job's start: ISO 8601, with an offset.")
    delay: Seconds | None = Field(None, description="Or from now. 0 lets it start at once.")


class Admission(BaseModel):
    """Where a ticket or job stands."""

    status: Literal["queued", "admitted", "terminal"]
    id: int
    position: int | None = Field(description="Its place in the queue, from 1.")
    slot: int | None
    token: int | None = Field(description="The fencing token, while it is admitted.")
    expires_at: datetime | None = Field(description="It lapses then, unless polled or renewed.")
    details: dict[str, Any] = Field(
        description="Such as `slots`, `lease_ttl`, `reason`; at the end `state`, `result`, `error`."
    )


class Outcome(BaseModel):
    status: str
    details: dict[str, Any]
