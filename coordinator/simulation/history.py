"""Demand, as a live installation has recorded it. Nothing here writes."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any

from coordinator.client.core import Core
from coordinator.client.plans import scalar
from coordinator.db.operations import Call
from coordinator.errors import InvalidArgument, TooLarge, UnknownResource
from coordinator.simulation.attempts import Row, add_requests
from coordinator.simulation.demand import (
    MAX_REQUESTS,
    Declared,
    Demand,
    Period,
)
from coordinator.simulation.settings import periods_of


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
    add_requests(demand, rows, answer["now"])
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
