"""Reading what waits, what runs and what happened."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, TypedDict, TypeVar, Unpack

from coordinator.client import listing, resources
from coordinator.client.bulk import Names
from coordinator.client.core import Core, until_emit
from coordinator.client.plans import Emit, Plan, Stream, one, records
from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.pages import PAGE_BYTES, pop_has_more
from coordinator.errors import CoordinatorError, InvalidArgument
from coordinator.records import (
    Health,
    HistoryEntry,
    LeaseEntry,
    QueueEntry,
    Record,
    Recovery,
    Status,
)

T = TypeVar("T")

_FIRST_PAGE = 20
_MAX_PAGE = 2000


class _ListFilters(TypedDict, total=False):
    """Each is a value or a list of values. `metadata` matches rows that contain it."""

    id: int | Sequence[int] | None
    resource: Names
    task: Names
    tenant: Names
    owner: Names
    agent: Names
    mission: Names
    assignment: Names
    execution: Names
    metadata: Mapping[str, Any] | None


class HistoryFilters(_ListFilters, total=False):
    state: Names
    cause: Names
    host: Names
    idempotency_key: Names
    final: bool | None


def status(core: Core) -> Plan[Status]:
    """Totals, counts by resource, agent, host and tenant, workers, and what is held back."""
    return Status(
        totals=Record((yield from one(Read("totals")))),
        resources=(yield from resources.resources(core)),
        agents=(yield from records(Read("agents", order_by=["agent"]))),
        hosts=(yield from records(Read("hosts", order_by=["resource", "host"]))),
        tenants=(yield from records(Read("tenants", order_by=["resource", "tenant"]))),
        workers=(yield from records(Read("workers", order_by=["owner"]))),
        promises=(yield from records(Read("promises", order_by=["resource", "id", "host"]))),
    )


def queue(
    core: Core, /, resource: str | None = None, *, limit: int | None = 1000, **filters: Any
) -> Plan[list[QueueEntry]]:
    """The first `limit` waiting requests, by resource and in order of admission."""
    return _listed(each_waiting(resource, limit, **filters))


def leases(core: Core, /, resource: str | None = None, **filters: Any) -> Plan[list[LeaseEntry]]:
    """The requests that hold slots now, by resource and slot."""
    return _listed(each_running(resource, **filters))


def each_waiting(resource: str | None, limit: int | None, /, **filters: Any) -> Stream[QueueEntry]:
    where = where_of({"resource": resource, **filters}, _ListFilters)
    return listing.requests(Read("queue", where, ["resource", "position", "id"], limit), QueueEntry)


def each_running(resource: str | None, /, **filters: Any) -> Stream[LeaseEntry]:
    where = where_of({"resource": resource, **filters}, _ListFilters)
    return listing.requests(Read("leases", where, ["resource", "slot", "id"]), LeaseEntry)


def _listed(stream: Stream[T]) -> Plan[list[T]]:
    items = []
    while emitted := (yield from until_emit(stream)):
        items.append(emitted.item)
    return items


def history(
    core: Core,
    *,
    since: datetime | timedelta | None = None,
    until: datetime | timedelta | None = None,
    limit: int | None = None,
    newest_first: bool = False,
    **filters: Unpack[HistoryFilters],
) -> Stream[HistoryEntry]:
    """Iterate over ended attempts by the time they finished, fetching a page at a time.

    `since` (inclusive) and `until` (exclusive) are moments, or timedeltas before now.
    """
    where, keys = where_of(filters, HistoryFilters), ["finished_at", "id", "attempt", "token"]
    return ended_between(
        Read("history", where, keys, limit), HistoryEntry, since, until, newest_first
    )


def ended_between(
    read: Read,
    record: Callable[[Row], T],
    since: datetime | timedelta | None,
    until: datetime | timedelta | None,
    newest_first: bool,
) -> Stream[T]:
    """Pages through a view whose order starts with `finished_at` and `id`."""
    where: list[Filter] = [
        ("finished_at", ">=", moment(since)),
        ("finished_at", "<", moment(until)),
    ]
    where += read.where
    order = [("-" if newest_first else "") + key for key in read.order_by]
    limit, page, seen_at_start = read.limit, _FIRST_PAGE, 0
    start: Sequence[Any] = ()
    while limit is None or limit > 0:
        size = page if limit is None else min(page, limit)
        rows = yield Read(read.view, where, order, size, seen_at_start, (), start, PAGE_BYTES)
        cut = pop_has_more(rows)
        for row in rows:
            key = (row["finished_at"], row["id"])
            start, seen_at_start = key, seen_at_start + 1 if key == start else 1
            yield Emit(record(row))
        if len(rows) < size and not cut:
            return
        limit = None if limit is None else limit - len(rows)
        page = min(len(rows) * (2 if cut else 10), _MAX_PAGE)


def recover(core: Core, resource: str | None = None) -> Plan[Recovery]:
    """End expired leases, admit what can run, and check the ledgers.

    Live clients do what is due by themselves, so this is for operators.
    """
    return Recovery((yield from one(Call("recover", {"resource": resource}, timeout=600))))


def health(core: Core) -> Plan[Health]:
    """Check that the database answers, and report on this client. Never raises."""
    client, started = core.client_state, time.monotonic()
    renewer = client.renewer
    listeners = [*([client.listener] if client.started else ()), *client.worker_listeners.copy()]
    latency = problem = None
    try:
        yield Call("channel", {"owner": client.owner}, retry_for=0, timeout=5)
    except CoordinatorError as error:
        problem = str(error)
    else:
        latency = time.monotonic() - started
    renewal = renewer.problem if len(renewer) else None
    listening = next((each.problem for each in listeners if each.problem), None)
    problems = {"database": problem, "renewal": renewal, "listener": listening}
    return Health(
        ok=not (problem or renewal),
        latency=latency,
        listening=bool(listeners) and all(each.listening for each in listeners),
        listener_gaps=sum(each.gaps for each in listeners),
        listener_gap_seconds=sum((each.gap_seconds for each in listeners), 0.0),
        connections=core.transport.connections,
        leases=len(renewer),
        leases_lost=renewer.losses,
        waiting_tickets=len(client.ticket_poller),
        awaited_jobs=len(client.job_poller),
        problems=[f"{part}: {text}" for part, text in problems.items() if text],
    )


def where_of(filters: Mapping[str, Any], allowed: type) -> list[Filter]:
    where: list[Filter] = []
    for column, value in filters.items():
        if column not in allowed.__annotations__:
            raise InvalidArgument(f"there is no filter {column!r}")
        if isinstance(value, Mapping):
            where.append((column, "contains", value))
        elif isinstance(value, list | tuple | set | frozenset | range):
            where.append((column, "in", list(value)))
        else:
            where.append((column, "=", value))
    return where


def moment(when: datetime | timedelta | None) -> datetime | None:
    return datetime.now(UTC) - when if isinstance(when, timedelta) else when


def as_list(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)
