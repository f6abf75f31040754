"""From the attempts that history has, back to the requests that led to them."""

import bisect
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from coordinator.durations import parse_seconds
from coordinator.simulation.demand import (
    Attempt,
    Demand,
    Request,
    Shift,
    Work,
)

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


def add_requests(demand: Demand, rows: list[Row], now: float) -> None:
    _Reader(demand, rows, now).read()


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
