"""Demand, as a live installation has recorded it. Nothing here writes."""

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from coordinator.client.core import Core
from coordinator.client.plans import scalar
from coordinator.db.operations import Call
from coordinator.durations import parse_seconds
from coordinator.errors import InvalidArgument, TooLarge, UnknownResource
from coordinator.simulation.demand import (
    MAX_REQUESTS,
    Attempt,
    Declared,
    Demand,
    Period,
    Request,
    Shift,
    Work,
)
from coordinator.simulation.settings import periods_of

# Read to understand a request, and not asked for again.
_NOT_REPLAYED = {
    *("depends_on", "lasts", "run_at", "parent", "hidden_key", "erased_at"),
    *("model", "memory", "labels"),
}
_USUAL_GRACE, _TIME_TO_REPORT = 10, 2  # as in `lasts`, of sql/gates/time_limits.sql


class Row(NamedTuple):
    """One attempt, from `replay_demand`."""

    id: int
    attempt: int
    resource: str
    task: str | None
    owner: str | None
    host: str | None
    state: str
    cause: str | None
    enqueued: float
    ready: float
    started: float | None
    ended: float | None
    goes_on: bool
    options: dict[str, Any]
    usage: dict[str, Any] | None


def read_settings(core: Core, names: Iterable[str], since: datetime | None) -> dict[str, Any]:
    call = Call("replay_settings", {"names": sorted(names), "since": since})
    answer: dict[str, Any] = core.drive(scalar(call))
    return answer


def present_settings(core: Core, resource: str) -> tuple[Declared | None, list[str]]:
    """A resource's settings, or None if there is none of that name, and its workers' hosts."""
    answer = read_settings(core, [resource], None)
    if not _has(answer, resource):
        return None, []
    budgets = _budgets(answer, [])
    answer = read_settings(core, {resource, *budgets}, None)
    [period] = periods_of(answer, [resource], budgets, 0, None)
    return period.settings, _hosts(answer, resource, [period], [])


def read_history(
    core: Core,
    resource: str,
    since: datetime,
    until: datetime | None,
    report: Callable[[int], None],
) -> Demand:
    if not _has(read_settings(core, [resource], None), resource):
        raise UnknownResource(f"unknown resource {resource!r}")
    # Requests that take slots of several resources tie those together.
    names: set[str] = set()
    tied = {resource}
    while tied - names:
        names |= tied
        rows = _read_rows(core, names, since, until, report)
        tied = {name for row in rows for name in (row.resource, *row.options.get("also", ()))}
    budgets = _budgets(read_settings(core, names, since), rows)
    answer = read_settings(core, names | budgets, since)
    rows = [row for row in rows if _was_ready(row, answer["now"])]
    if not any(row.started for row in rows):
        raise InvalidArgument(f"nothing has started on {resource!r} in that time: try a longer one")

    start = max(since.timestamp(), min(row.ready for row in rows))
    arrivals = {row.options.get("tenant"): row.enqueued for row in reversed(rows)}
    periods = periods_of(answer, names, budgets, start, arrivals)
    end = max(row.ended or answer["now"] for row in rows)
    periods = periods[:1] + [period for period in periods[1:] if period.start < end]
    caveats = []
    if (alike := _with_the_last_layout(periods)) != periods:
        periods = alike
        rows = [row for row in rows if row.ended is None or row.ended > periods[0].start]
        caveats.append(
            f"It starts at {datetime.fromtimestamp(periods[0].start, UTC):%Y-%m-%d %H:%M} UTC,"
            " when slots per host or per device were last laid out anew."
        )
        if not any(row.started for row in rows):
            raise InvalidArgument(f"nothing has started on {resource!r} since its slots changed")
    demand = Demand(resource, [], periods, _hosts(answer, resource, periods, rows), [])
    demand.caveats = caveats + _caveats(rows)
    for name, _, tasks in answer["workers"]:
        demand.limits |= {(name, task): declared for task, declared in (tasks or {}).items()}
    _Reader(demand, rows, answer["now"]).read()
    return demand


def _has(answer: dict[str, Any], resource: str) -> bool:
    return any(row[:2] == ["resource", resource] for row in answer["settings"])


def _read_rows(
    core: Core,
    names: set[str],
    since: datetime,
    until: datetime | None,
    report: Callable[[int], None],
) -> list[Row]:
    rows: dict[tuple[int, int], Row] = {}  # one that is seen twice has moved on meanwhile
    last = until.timestamp() if until else float("inf")
    for part in ("waiting", "running", "ended"):
        after: dict[str, Any] = {"after_time": since}
        while any(after.values()):
            call = Call("replay_demand", {"resources": sorted(names), "part": part, **after})
            after = core.drive(scalar(call))
            page = map(Row._make, after.pop("rows"))
            rows |= {row[:2]: row for row in page if row.enqueued < last}
            if len(rows) > MAX_REQUESTS:
                raise TooLarge(f"over {MAX_REQUESTS:,} attempts in that time: try a shorter one")
            report(len(rows))
    return [rows[key] for key in sorted(rows)]


def _was_ready(row: Row, now: float) -> bool:
    if row.started is not None:
        return True
    if row.state == "waiting":
        return row.ready <= now and row.cause not in ("dependencies", "children", "signal")
    return row.ready < (row.ended or now) and row.cause != "dependency"


def _budgets(answer: dict[str, Any], rows: list[Row]) -> set[str]:
    names = {row[4] for row in answer["settings"] if (row[0], row[3]) == ("resource", "budget")}
    for _, kind, _, _, setting, *values in answer["changes"]:
        names.update(values if (kind, setting) == ("resource", "budget") else ())
    for row in rows:
        named = row.options.get("budget", [])
        names.update([named] if isinstance(named, str) else named)
    return names - {None}


def _hosts(
    answer: dict[str, Any], resource: str, periods: list[Period], rows: list[Row]
) -> list[str]:
    """The most used first."""
    hosts = Counter(row.host for row in rows)
    hosts.update({host: 0 for name, host, _ in answer["workers"] if name == resource})
    if not hosts.keys() - {None}:
        hosts.update(periods[-1].settings["resources"][resource].get("hosts", {}).keys())
    return sorted((host for host in hosts if host), key=lambda host: (-hosts[host], host))


def _with_the_last_layout(periods: list[Period]) -> list[Period]:
    """The layout changes only while nothing runs, and in a replay something might."""

    def layout(period: Period) -> list[tuple[bool, int | None]]:
        resources = period.settings["resources"].values()
        return [("per_host" in each, each.get("slots_per_device")) for each in resources]

    return [list(same) for _, same in itertools.groupby(periods, layout)][-1]


def _caveats(rows: list[Row]) -> list[str]:
    counts = Counter(key for row in rows for key in row.options)
    counts["timed_out"] = sum(row.cause == "timeout" for row in rows)
    counts["parent"] += sum(row.state == "suspended" for row in rows)
    said = {
        "model": "The memory of models, and the time to load them, are left out.",
        "memory": "Reserved model memory is left out.",
        "labels": "Runners are taken to be there at once, whatever their labels.",
        "hidden_key": "Serial keys are left out, since this role may not read payloads.",
        "parent": "Children arrive and suspended jobs wake when they did, whatever they wait for.",
        "erased_at": "Erased requests have lost any serial keys, and so do not wait in line.",
        "part_of": "A gang holds all of its slots until its last member ends.",
        "timed_out": "What timed out is lost under any longer limit too: its length is unknown.",
    }
    return [text for key, text in said.items() if counts[key]]


def _times_to_stop(rows: list[Row]) -> dict[int, float]:
    """A victim is taken to have been told when the request that got its slots became ready."""
    starts = sorted((row.started, row.ready) for row in rows if row.started is not None)
    stops = {}
    for row in rows:
        if row.cause == "preempted" and row.started and row.ended:
            place = bisect.bisect(starts, (row.ended,))
            for _, ready in starts[place : place + 1]:
                longest = row.options.get("stop_grace", _USUAL_GRACE) + _TIME_TO_REPORT
                if row.started < ready and 0 <= row.ended - ready <= longest:
                    stops[row.id] = row.ended - ready
    return stops


class _Reader:
    """Turns attempts into the requests that led to them."""

    def __init__(self, demand: Demand, rows: list[Row], now: float) -> None:
        self._demand = demand
        self._rows = rows
        self._now = now
        self._by_id: dict[int, Request] = {}
        self._keys: dict[str, str] = {}
        self._starts = [period.start for period in demand.periods]
        lengths = defaultdict(list)
        for row in rows:
            if row.started is not None:
                for key in ((row.resource, row.task), ()):
                    lengths[key].append((row.ended or now) - row.started)
        self._usual = {key: statistics.median(seconds) for key, seconds in lengths.items()}
        self._stops = _times_to_stop(rows)
        self._usual_stop = statistics.median(self._stops.values() or [0])

    def read(self) -> None:
        demand = self._demand
        for row in self._rows:
            if row.started is not None and row.task and row.owner:
                end = row.ended or self._now
                demand.shifts.append(
                    Shift(row.owner, row.host, row.resource, row.task, row.started, end)
                )
        running = set()
        for rows in self._chains():
            demand.requests.append(request := self._request(rows))
            self._by_id[rows[0].id] = request
            if (rows[0].started or self._now) < demand.start:
                running.add(request)
        demand.requests.sort(key=lambda request: (request not in running, request.came))
        counts = {
            "Requests that never started ({:,}) are given their task's median run.": sum(
                not rows[0].started for rows in self._chains()
            ),
            "Those that still wait ({:,}) count with at most their wait so far.": sum(
                each.counted and each.still_waits is not None for each in demand.requests
            ),
            "Requests that still run ({:,}) are taken to end now.": sum(
                row.state == "running" for row in self._rows
            ),
        }
        demand.caveats += [text.format(count) for text, count in counts.items() if count]

    def _chains(self) -> Iterator[list[Row]]:
        """A request's attempts. A retry by hand is a request of its own."""
        chain: list[Row] = []
        for row in self._rows:
            if "part_of" in row.options:
                continue
            if chain and (row.id != chain[-1].id or not chain[-1].goes_on):
                yield chain
                chain = []
            chain.append(row)
        if chain:
            yield chain

    def _request(self, rows: list[Row]) -> Request:
        demand, first = self._demand, rows[0]
        request = Request(first.resource, first.task, self._options(first), first.ready, [])
        request.ran_on = first.host
        request.had_limit = first.options.get("timeout", first.options.get("time_limit"))
        request.stops_in = self._stops.get(first.id, self._usual_stop)
        request.counted = first.ready >= demand.start
        if first.state == "waiting":
            request.still_waits = first.ready, self._now
            request.counted &= (first.resource, first.task) in self._usual  # or none can run it
        if first.attempt == 1 and (needed := first.options.get("depends_on")):
            request.after = [self._by_id[id] for id in needed if id in self._by_id]
            if len(request.after) == len(needed):  # so it can be ready sooner than it was
                run_at = first.options.get("run_at")
                request.came = (
                    datetime.fromisoformat(run_at).timestamp() if run_at else first.enqueued
                )
            request.came = max([request.came, *(other.came for other in request.after)])
        if first.started is None and first.cause != "deadline":
            request.left = first.ended

        at_least = 0.0
        ran = [row for row in rows if row.started is not None]
        for row, following in itertools.zip_longest(ran, ran[1:]):
            started, ended = max(row.started or 0, demand.start), row.ended or self._now
            slots = request.slots_of(demand.resource)
            lost = row.cause if row.cause in ("preempted", "timeout") else None
            demand.attempts.append(Attempt(request, row.ready, started, ended, slots, lost))
            at_least = max(at_least, ended - started)
            if row.cause != "preempted" or following is None:  # the replay preempts for itself
                pause = max(following.ready - ended, 0) if following else 0
                request.work.append(
                    Work(
                        at_least, pause, row.usage, row.cause == "timeout", row.state == "suspended"
                    )
                )
                at_least = 0
        if not ran:
            request.work = [Work(self._usual.get((first.resource, first.task), self._usual[()]))]
        return request

    def _options(self, row: Row) -> dict[str, Any]:
        options = {key: value for key, value in row.options.items() if key not in _NOT_REPLAYED}
        if (key := options.get("serial_key")) is not None:
            options["serial_key"] = self._keys.setdefault(key, str(len(self._keys)))
        else:
            options.pop("serial_limit", None)
        if row.task is None and row.host:
            options["host"] = row.host
        # The resource's own limit was written into it, and would hide another.
        name = "timeout" if row.task else "time_limit"
        if name in options and options[name] in self._usual_limits(row):
            del options[name]
        elif name not in options and row.task and "lasts" in row.options:  # its task declared one
            grace = options.get("stop_grace", _USUAL_GRACE)
            limit = row.options["lasts"] - _TIME_TO_REPORT - grace
            self._demand.limits.setdefault((row.resource, row.task), {"timeout": max(limit, 0.001)})
        return options

    def _usual_limits(self, row: Row) -> list[float]:
        place = max(bisect.bisect(self._starts, row.started or row.enqueued) - 1, 0)
        settings = self._demand.periods[place].settings["resources"][row.resource]
        limit = settings.get("default_time_limit", settings.get("max_time_limit"))
        return [] if limit is None else [parse_seconds(limit)]
