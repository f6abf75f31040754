"""What the library's calls return.

Answers and rows of views are records: read-only mappings whose keys are also attributes. The
annotations name the usual fields. A record has every column that the database sent, so one that
a newer schema adds is there too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar, Literal


class Record(Mapping[str, Any]):
    """A row. Its `details`, if it has any, are read as attributes too."""

    __slots__ = ("_row",)

    def __init__(self, row: Mapping[str, Any]) -> None:
        self._row = row

    def __getitem__(self, key: str) -> Any:
        return self._row[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row)

    def __len__(self) -> int:
        return len(self._row)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            for source in (self._row, self._row.get("details") or {}):
                if name in source:
                    return source[name]
            # The database leaves out details that are null.
            if any(name in getattr(kind, "__annotations__", ()) for kind in type(self).__mro__):
                return None
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    def __repr__(self) -> str:
        fields = ", ".join(
            f"{key}={value!r}" for key, value in self._row.items() if value is not None
        )
        return f"{type(self).__name__}({fields})"


class Placement(Record):
    """The copy of a model that a lease or job may use."""

    __slots__ = ()

    host: str
    runtime: str
    kind: str
    """ollama, llama-server, process or advisory."""
    url: str | None
    """The runtime's base URL, without `/v1`."""
    model: str
    runtime_model: str
    """What to call the model in requests to the runtime."""


class Admission(Record):
    """Where a ticket or job stands."""

    __slots__ = ()

    status: Literal["admitted", "queued", "terminal", "unknown"]
    id: int
    position: int | None
    slot: int | None
    token: int | None
    expires_at: datetime | None
    details: Mapping[str, Any]
    resource: str | None
    task: str | None
    tenant: str | None
    attempt: int | None
    owner: str | None
    slots: list[int] | None
    cancel_requested: bool | None
    progress: Mapping[str, Any] | None
    reason: str | None
    state: Literal["completed", "failed", "cancelled", "interrupted"] | None
    cause: str | None
    error: str | None
    result: Any
    usage: Mapping[str, float] | None
    waited: float | None
    erased: str | None
    """Why it has no payloads, if they have been removed."""


class Explanation(Record):
    """Why a request waits."""

    __slots__ = ()

    status: str
    id: int
    gate: str | None
    reason: str | None
    position: int | None
    estimated_start: datetime | None
    details: Mapping[str, Any]
    priority: Mapping[str, float] | None


class LogChunk(str):
    """A piece of a job's output. It is its text, with bytes that are not UTF-8 spelled out."""

    data: bytes
    """Exactly what was printed."""
    stream: Literal["stdout", "stderr"]
    attempt: int
    rank: int | None
    """Which member of a gang printed it."""
    dropped: int
    """How many bytes of its stream are missing just before it."""


class CallOutcome(Record):
    """What `cancel`, `retry` or `update` did."""

    __slots__ = ()

    status: str
    details: Mapping[str, Any]
    state: str | None
    started: bool | None
    """Whether an update let the request start at once."""


class Recovery(Record):
    """What `recover` found and did."""

    __slots__ = ()

    resources_scanned: int
    requests_reconciled: int
    requests_running: int
    inconsistent: list[str]
    actions: list[Any]


class Erasure(Record):
    """What `erase` did, or in a dry run would do."""

    __slots__ = ()

    requests: int
    """How many jobs and tickets were erased."""
    cancelled: int
    """How many of those were live."""
    schedules: int
    running: list[int]
    """Those that were told to stop, and have yet to."""


class Resource(Record):
    """A row of the view `resources`."""

    __slots__ = ()

    name: str
    state: Literal["available", "paused", "draining"]
    capacity: int | None
    per_host: int | None
    slots_per_device: int | None
    backfill: bool
    default_time_limit: timedelta | None
    max_time_limit: timedelta | None
    declared_hosts_only: bool
    declared_tenants_only: bool
    budget: str | None
    busy: int
    idle: int | None
    queued: int
    delayed: int
    max_queued: int
    completed: int
    failed: int
    cancelled: int
    interrupted: int
    total_wait: timedelta
    total_run: timedelta
    avoidable_idle: timedelta
    input_tokens: int
    output_tokens: int
    backend: str | None
    model: str | None
    location: str | None
    metadata: Mapping[str, Any] | None


class _Request(Record):
    __slots__ = ()

    id: int
    resource: str
    task: str | None
    tenant: str | None
    attempt: int
    weight: int
    owner: str | None
    enqueued_at: datetime
    metadata: Mapping[str, Any] | None
    args: Mapping[str, Any] | None
    parent: int | None
    root: int
    release: str | None
    time_limit: timedelta | None
    preemptible: bool
    hosts: int | None


class QueueEntry(_Request):
    """A row of the view `queue`."""

    __slots__ = ()

    position: int | None
    effective_priority: float
    ready_at: datetime | None
    promised_start: datetime | None


class LeaseEntry(_Request):
    """A row of the view `leases`."""

    __slots__ = ()

    token: int
    slot: int | None
    slots: list[int] | None
    host: str | None
    admitted_at: datetime
    expires_at: datetime
    cancel_requested: bool
    stop_reason: str | None
    stopped_for: int | None
    gang: int | None
    rank: int | None


class HistoryEntry(_Request):
    """A row of the view `history`: one ended attempt."""

    __slots__ = ()

    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"]
    token: int | None
    admitted_at: datetime | None
    finished_at: datetime
    error: str | None
    cause: str | None
    final: bool
    waited: timedelta | None
    ran: timedelta | None
    usage: Mapping[str, float] | None
    cost: Decimal | None
    currency: str | None
    estimated: bool
    result: Any
    erased_at: datetime | None
    erased_by: Literal["erasure", "retention"] | None


@dataclass(frozen=True, slots=True, kw_only=True)
class FeedPage:
    """Ended attempts, and the cursor from which the feed goes on after them."""

    attempts: list[HistoryEntry]
    cursor: str
    more: bool
    """Whether further attempts may be there already."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure:
    """A job that has failed for good, as its `on_failure` task gets it."""

    __pydantic_config__: ClassVar[Any] = {"extra": "ignore"}  # a newer schema may send more

    id: int
    task: str
    resource: str = "default"
    tenant: str | None = None
    attempt: int = 1
    state: str = "failed"
    """`failed`, or `interrupted` if its last worker died."""
    cause: str | None = None
    error: str | None = None
    args: Mapping[str, Any] | None = field(default_factory=dict)
    """The job's arguments, as JSON."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Status:
    """The rows of the views of the same names."""

    totals: Record
    resources: list[Resource]
    agents: list[Record]
    hosts: list[Record]
    tenants: list[Record]
    workers: list[Record]
    promises: list[Record] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Health:
    """The state of one client in this process."""

    ok: bool
    """The database answers, and the last renewal succeeded."""
    latency: float | None
    """Seconds that the database took to answer. None if it did not."""
    listening: bool
    """Waiters are woken by notification. False until something has waited, and while polling."""
    listener_gaps: int
    listener_gap_seconds: float
    connections: int
    leases: int
    leases_lost: int
    waiting_tickets: int
    awaited_jobs: int
    problems: list[str]
