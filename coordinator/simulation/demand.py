"""What was asked of a resource. Times are seconds since 1970, and lengths are seconds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_REQUESTS = 1_000_000

Declared = dict[str, Any]
"""Settings, as `apply` takes them."""


class Work(NamedTuple):
    """What one attempt has to do, once it has its slots."""

    seconds: float
    pause: float = 0
    """From its end until the next attempt is ready."""
    usage: dict[str, Any] | None = None
    timed_out: bool = False
    suspends: bool = False
    """The next attempt joins the queue at its back."""


@dataclass(slots=True, eq=False)
class Request:
    resource: str
    task: str | None
    """None for a ticket."""
    options: dict[str, Any]
    came: float
    work: list[Work]
    left: float | None = None
    """When it was withdrawn, if that was before it started."""
    after: list["Request"] = field(default_factory=list)
    counted: bool = True
    """False if only a part of its wait lies in the period. It takes slots all the same."""
    ran_on: str | None = None
    had_limit: float | None = None
    stops_in: float = 0
    """How long it keeps its slots once it is preempted."""
    still_waits: tuple[float, float] | None = None
    """Since when, and until when history knows of it."""

    def slots_of(self, resource: str) -> int:
        if resource != self.resource:
            return int(self.options.get("also", {}).get(resource, 0))
        return int(self.options.get("weight", 1) * self.options.get("hosts", 1))


class Attempt(NamedTuple):
    """One that started, in the past or in a replay."""

    request: Request
    ready: float
    started: float
    ended: float
    slots: int
    """Of the resource that is studied."""
    lost: str | None = None
    """Why its work was lost: preempted, or timeout."""


class Shift(NamedTuple):
    """A worker ran a job, or a member of a gang."""

    worker: str
    host: str | None
    resource: str
    task: str
    started: float
    ended: float


class Period(NamedTuple):
    """The settings that hold from a time on."""

    start: float
    settings: Declared
    paused: frozenset[str] = frozenset()


@dataclass(slots=True)
class Demand:
    resource: str
    requests: list[Request]
    """Those that were running at the start come first, and the rest by their arrival."""
    periods: list[Period]
    hosts: list[str]
    """Those known to have had a worker."""
    attempts: list[Attempt]
    """As it was. Empty for a trace that does not say when its jobs started."""
    shifts: list[Shift] = field(default_factory=list)
    limits: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    """The time limits that workers declare, by resource and task."""
    caveats: list[str] = field(default_factory=list)

    @property
    def start(self) -> float:
        return self.periods[0].start
