"""All the evidence of a run: what clients saw, and what the database recorded.

Times are seconds since the run began, on the database's clock or on the clients' monotonic one.
No check of exclusion compares one with the other.
"""

import collections
import math
import re
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psycopg
from psycopg.rows import args_row, namedtuple_row

from tests.chaos import journal


class Attempt(NamedTuple):
    """A row of `history`, or a lease that never ended."""

    id: int
    resource: str
    token: int | None
    admitted: float | None
    finished: float
    slots: list | None = None
    weight: int = 1
    state: str = "completed"
    attempt: int = 1
    final: bool = True
    task: str | None = None
    key: str | None = None
    result: Any = None
    ready: float = 0.0
    host: str | None = None
    tenant: str | None = None
    also: dict | None = None
    metadata: dict | None = None
    cause: str | None = None
    model: str | None = None
    granted: float | None = None  # later than `admitted`, if it took locks beyond its ledger's
    owner: str | None = None
    serial_key: str | None = None
    failure_of: int | None = None
    priority: int = 0
    time_limit: float | None = None
    preemptible: bool = False
    hosts: int | None = None  # of a gang's job
    gang: int | None = None  # a member's job
    rank: int | None = None
    cost: float | None = None
    estimated: bool = False

    @property
    def start(self):
        return self.granted or self.admitted

    def __str__(self):
        span = "never ran" if self.token is None else f"{self.admitted:.6f} to {self.finished:.6f}"
        return (
            f"recorded: request {self.id} attempt {self.attempt} token {self.token} on"
            f" {self.resource} slots {self.slots}, {span}, {self.state}"
            + (f" ({self.cause})" if self.cause else "")
        )


class Hold(NamedTuple):
    """A client was sure of these slots from `since` to `until`. None: it never was."""

    id: int
    resource: str
    token: int
    since: float
    until: float | None
    slots: list
    also: dict | None = None
    memory: int = 0
    actor: str = "?"

    def __str__(self):
        span = "already lost" if self.until is None else f"{self.since:.6f} to {self.until:.6f}"
        return (
            f"{self.actor} held request {self.id} token {self.token} on {self.resource}"
            f" slots {self.slots}, {span}"
        )


@dataclass
class Record:
    attempts: list = field(default_factory=list)
    holds: dict = field(default_factory=dict)  # by id and token
    events: dict = field(default_factory=lambda: collections.defaultdict(list))  # by kind
    tables: dict = field(default_factory=lambda: collections.defaultdict(list))
    calm: tuple = (math.inf, math.inf)  # when no fault, nor its after-effect, was at work


class Origin(NamedTuple):
    wall: float
    monotonic: float

    @classmethod
    def now(cls):
        return cls(time.time(), time.monotonic())


def _at(column):
    return f"(extract(epoch from {column}) - %(origin)s::numeric)::float8"


_PLACING = "priority, extract(epoch from time_limit)::float8, preemptible, hosts, gang, rank"
ATTEMPTS = f"""
    select h.id, h.resource, token, {_at("admitted_at")}, {_at("h.finished_at")}, slots, weight,
        h.state, h.attempt, final, h.task, args ->> 'key', result, {_at("ready_at")}, h.host,
        h.tenant, also, metadata, h.cause, m.model, {_at("g.at")}, h.owner,
        serial_key, failure_of, {_PLACING}, m.cost::float8, m.estimated
    from coordinator.history h left join coordinator.model_calls m using (id, attempt)
    left join late_grant g using (id, token)
    union all
    select id, resource, token, {_at("admitted_at")}, 'infinity', slots, weight, 'running', attempt,
        false, task, args ->> 'key', null, {_at("admitted_at")}, host, tenant, also, metadata, null,
        null, {_at("g.at")}, owner, serial_key, failure_of, {_PLACING}, null, false
    from coordinator.leases left join late_grant g using (id, token)
"""
TABLES = {
    "counters": "select * from counter",
    "increments": "select * from increment",
    "payments": "select * from payment",
    "limit_changes": f"""
        select name, value, {_at("began")} as began, {_at("ended")} as ended
        from limit_change order by ended""",
    "charges": f"""
        select c.budget, h.resource, request_id, c.attempt, reserved::float8, used::float8,
            coalesce(reserved > 0 and h.metadata ? 'guess', false) as is_guess,
            {_at("coalesce(g.at, reserved_at)")} as reserved_at, {_at("settled_at")} as settled_at
        from coordinator.charges c
        left join coordinator.history h on (h.id, h.attempt) = (c.request_id, c.attempt)
        left join late_grant g on (g.id, g.token) = (h.id, h.token)
        where kind = 'usd'""",
    "budgets": "select budget, used::float8 from coordinator.budgets where kind = 'usd'",
    "model_events": f"""
        select model, event, {_at("at")} as at from model_move order by 3""",
    "backfills": f"select token, promised, {_at('starts_by')} as starts_by from backfill",
    "missed_wakeups": "select * from missed_wakeup",
    "steps": "select id, result from coordinator.steps",
    "edits": "select * from edit",
    "merges": """
        select coalesce(sum(merged), 0)::bigint as merged, count(follows) as followed
        from coordinator.history where final and unique_key is not null""",
    "kept_signals": """
        select id, payload ->> 'key' as key, waits_for
        from coordinator.signals left join coordinator.queue using (id) where state = 'kept'""",
    # Whatever these find should be gone at the end.
    "leftovers": """
        select format('request %%s still holds slots %%s of %%s; its lease ran to %%s', id, slots,
            resource, expires_at) as what from coordinator.leases
        union all
        select format('%%s counts %%s busy, %%s queued and %%s delayed',
            name, busy, queued, delayed)
        from coordinator.resources where (busy, queued, delayed) <> (0, 0, 0)
        union all
        select format('%%s counts %%s busy on %%s', resource, busy, host)
        from coordinator.hosts where busy <> 0
        union all
        select format('%%s counts %%s running for %%s', resource_id, running, tenant)
        from coordinator._tenant where running <> 0
        union all
        select format('resource %%s keeps the slots %%s', resource_id, held)
        from coordinator._ledger where held <> '{}'
        union all
        select format('%%s counts %%s plain bytes', host, plain_bytes)
        from coordinator.model_hosts where plain_bytes <> 0
        union all
        select format('%%s counts %%s calls', model, running)
        from coordinator.models where running <> 0
        union all
        select format('request %%s still has the turn under its key', id)
        from coordinator._serial_holder
        union all
        select format('slots are still held back for request %%s', id) from coordinator.promises
        union all
        select format('an enqueue has yet to be merged into job %%s', given) from coordinator._merge
        union all
        select format('request %%s still waits on %%s: %%s', id, resource,
            (coordinator.why(id)).reason)
        from (select * from coordinator.queue limit 20) waiting""",
}


# A job that fails for good is logged with its traceback, and these are the load's own failures.
_MEANT = re.compile(r" failed for good: .*\n(    .*\n)*?    coordinator\.errors\.Job\w+: ")


def first_traceback(log):
    _, crashed, rest = _MEANT.sub("", log).partition("Traceback (most recent")
    return crashed + rest[:5000].partition("\n20")[0]  # up to the next line with a date


def gather(folder, dsn, origin, calm):
    record = Record(calm=tuple(moment - origin.monotonic for moment in calm))
    for event in journal.read(folder):
        for name in ("at", "since", "until"):
            if event.get(name) is not None:
                event[name] -= origin.monotonic
        if event["kind"] != "held":
            record.events[event["kind"]].append(event)
            continue
        hold = Hold(**{name: event[name] for name in Hold._fields if name in event})
        earlier = record.holds.get((hold.id, hold.token))
        if earlier and earlier.since != hold.since:
            record.events["delivered_twice"].append({"first": earlier, "second": hold})
        if hold.until is not None or not earlier:
            record.holds[hold.id, hold.token] = hold
    for log in folder.glob("*.log"):
        if error := first_traceback(log.read_text(errors="replace")):
            record.events["surprise"].append({"actor": log.stem, "at": None, "error": error})
    with psycopg.connect(dsn, row_factory=namedtuple_row, autocommit=True) as conn:
        conn.execute("set idle_in_transaction_session_timeout = 0")
        conn.execute("begin isolation level repeatable read")
        parameters = {"origin": origin.wall}
        with conn.cursor(row_factory=args_row(Attempt)) as cursor:
            record.attempts = cursor.execute(ATTEMPTS, parameters).fetchall()
        for name, query in TABLES.items():
            record.tables[name] = conn.execute(query, parameters).fetchall()
    for a in record.attempts:  # a member's handler knows only its job's id
        if hold := a.gang and record.holds.pop((a.gang, a.token), None):
            record.holds[a.id, a.token] = hold._replace(id=a.id)
    return record
