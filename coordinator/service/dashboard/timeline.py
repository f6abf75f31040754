"""Who held each slot of a resource, and when."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

from markupsafe import Markup, escape

from coordinator import work_names
from coordinator.db.operations import Filter, Read, Row
from coordinator.durations import duration
from coordinator.service.backend import Queries
from coordinator.service.dashboard.rendering import colour_key

_IN_LEGEND = 12
_MAX_LEASES = 1000
_NAME_SHOWN = 120
_LABELLED_FROM = 4.0  # percent of the width
_COLUMNS = (
    *("id", "attempt", "resource", "tenant", "host", "slots", "hosts", "gang", "admitted_at"),
    *work_names.COLUMNS,
)


class Slot(NamedTuple):
    host: str
    number: int


@dataclass(frozen=True, slots=True)
class Timeline:
    resource: str
    span: timedelta
    narrowed: bool
    """Whether it is shorter than asked for, because so many attempts ended."""
    rows: list[tuple[str, Markup]]
    hidden_rows: int
    legend: list[tuple[str, str]]
    """The commonest holders, each with its colour's key."""
    not_in_legend: int


async def read_holders(
    db: Queries, resources: Sequence[Row], since: datetime, limit: int
) -> dict[str, tuple[list[Row], datetime]]:
    """For each resource, its attempts, and the time from which none of them is missing."""
    found = {}
    for name in (resource["name"] for resource in resources):
        attempts, complete_from = {}, since
        own: Filter = ("resource", "=", name)
        via_also: Filter = ("also", "contains", {name: []})
        for which in (own, via_also):
            # Leases first: one that ends in between is then seen twice, and not missed.
            for lease in await db.run(Read("leases", [which], (), _MAX_LEASES, columns=_COLUMNS)):
                attempts[lease["id"], lease["attempt"]] = lease | {"state": "running"}
            where: list[Filter] = [which, ("finished_at", ">=", since), ("token", ">", 0)]
            columns = (*_COLUMNS, "finished_at", "state", "cause")
            ended = await db.run(Read("history", where, ["-finished_at"], limit, columns=columns))
            attempts |= {(row["id"], row["attempt"]): row for row in ended}
            if len(ended) == limit:
                complete_from = max(complete_from, ended[-1]["finished_at"])
        found[name] = (sorted(attempts.values(), key=lambda row: row["admitted_at"]), complete_from)
    return found


def lay_out(
    resource: Row,
    attempts: Sequence[Row],
    window: tuple[datetime, datetime],
    asked: timedelta,
    max_rows: int,
) -> Timeline:
    start, now = window
    span = max(now - start, timedelta(milliseconds=1))
    attempts = [each for each in attempts if each.get("finished_at", now) >= start]
    by_slot = _by_slot(resource, attempts, now, max_rows)
    rows = []
    for slot in sorted(by_slot)[:max_rows]:
        bars = "".join(_bar(each, start, span, now) for each in by_slot[slot])
        numbered = resource["capacity"] is not None or resource["per_host"] is not None
        label = f"{slot.host or 'slot'} {slot.number}" if numbered else ""
        rows.append((label, Markup(bars)))
    holders = Counter(map(_holder, attempts))
    legend = sorted(who for who, _ in holders.most_common(_IN_LEGEND))
    slots = max(len(by_slot), 0 if resource["per_host"] else resource["capacity"] or 0)
    return Timeline(
        resource["name"],
        span,
        span < asked,
        rows,
        slots - len(rows),
        legend,
        len(holders) - len(legend),
    )


def _by_slot(
    resource: Row, attempts: Sequence[Row], now: datetime, max_rows: int
) -> dict[Slot, list[Row]]:
    by_slot: dict[Slot, list[Row]] = defaultdict(list)
    if not resource["per_host"]:
        by_slot |= {Slot("", n): [] for n in range(min(resource["capacity"] or 0, max_rows))}
    for attempt in attempts:
        if attempt["hosts"]:
            continue  # its members hold the slots
        own = attempt["resource"] == resource["name"]
        numbers = attempt["slots"] if own else attempt["also"][resource["name"]]
        host = attempt["host"] or "" if resource["per_host"] else ""
        if not numbers:  # an unlimited resource has no slots: take the first row that is free
            numbers = [
                next(n for n in itertools.count() if _is_free(by_slot[Slot(host, n)], attempt, now))
            ]
        for number in numbers[:max_rows]:
            by_slot[Slot(host, number)].append(attempt)
    return by_slot


def _is_free(row: list[Row], attempt: Row, now: datetime) -> bool:
    return not row or bool(row[-1].get("finished_at", now) <= attempt["admitted_at"])


def _holder(attempt: Row) -> tuple[str, str]:
    name = attempt["tenant"] or attempt["task"] or attempt["agent"] or work_names.work_name(attempt)
    return name, colour_key(name, attempt["tenant"] is not None)


def _bar(attempt: Row, start: datetime, span: timedelta, now: datetime) -> str:
    """Not in the template, where hundreds of these would be most of a page's time."""
    began, state = attempt["admitted_at"], attempt["state"]
    ended = min(attempt.get("finished_at", now), now)
    left = min(max((began - start) / span * 100, 0), 99.8)
    width = max((ended - start) / span * 100 - left, 0.2)
    name = escape(work_names.work_name(attempt)[:_NAME_SHOWN])
    notes = escape("".join(f", {note}" for note in work_names.work_notes(attempt)))
    whose = f" for {escape(attempt['tenant'])}" if attempt["tenant"] else ""
    gave_way = attempt.get("cause") == "preempted"
    job, ending = attempt["gang"] or attempt["id"], "preempted" if gave_way else state
    title = f"{job}: {name}{whose}{notes}, {ending}, {duration(max(ended - began, timedelta()))}"
    place = f'x="{left:.2f}%" width="{width:.2f}%"'
    shapes = f'<rect {place} height="100%" rx="3"/>'
    if ending in ("failed", "interrupted"):
        shapes += f'<rect class="fault" {place} y="75%" height="25%"/>'
    if width >= _LABELLED_FROM:
        shapes += f'<svg {place}><text x="5" y="50%">{name}</text></svg>'
    size = "thin" if width < 0.8 else "short" if width < 3 * _LABELLED_FROM else "long"
    return (
        f'<a href="#/jobs/{job}" data-key="{attempt["id"]}/{attempt["attempt"]}"'
        f' class="{state} {size}" data-who="{_holder(attempt)[1]}" tabindex="-1">'
        f"<title>{title}</title>{shapes}</a>"
    )
