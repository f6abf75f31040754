"""Waits, slot use and lost work, measured in the same way for the past and for a replay."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from coordinator.simulation.demand import Attempt, Declared, Period, Request

Figures = dict[str, Any]


def measure(
    resource: str,
    requests: list[Request],
    attempts: list[Attempt],
    periods: list[Period],
    hosts: list[str],
) -> Figures:
    """Without periods, how many slots there were is not known."""
    attempts = [attempt for attempt in attempts if attempt.slots and not _is_too_late(attempt)]
    started = {attempt.request for attempt in attempts}
    unstarted = [
        request
        for request in requests
        if request.counted and request.slots_of(resource) and request not in started
    ]
    waits = [attempt for attempt in attempts if attempt.request.counted]
    for request in unstarted:
        if request.still_waits:  # or a backlog would look like no wait at all
            ready, now = request.still_waits
            waits.append(Attempt(request, ready, now, now, request.slots_of(resource)))
    first = min((attempt.started for attempt in attempts), default=0)
    last = max((attempt.ended for attempt in attempts), default=0)
    # Later, only a few long jobs may be left, since demand stops where the record does.
    until = max((each.started for each in attempts if each.started > first + 0.1), default=last)
    offered = _offered(resource, periods, hosts, first, until)
    used = _slot_seconds(each._replace(ended=min(each.ended, until)) for each in attempts)
    lost = [attempt for attempt in attempts if attempt.lost]
    return {
        **_waits(waits),
        "never_started": len(unstarted),
        "span": last - first,
        "slot_seconds": _slot_seconds(attempts),
        "slot_use": min(used / offered, 1) if offered else None,
        "peak_slots": peak((each.started, each.ended, each.slots) for each in attempts),
        "lost_attempts": len(lost),
        "lost_slot_seconds": _slot_seconds(lost),
        "tenants": _by("tenant", waits, lambda attempt: attempt.request.options.get("tenant")),
        "sizes": _by("slots", waits, lambda attempt: attempt.slots),
    }


def peak(spans: Iterable[tuple[float, float, int]]) -> int:
    """The most that was held at once. What ends makes room for what starts in the same instant."""
    steps = sorted(step for start, end, size in spans for step in ((start, size), (end, -size)))
    return max(itertools.accumulate((step for _, step in steps), initial=0))


def slots_of_hosts(settings: Declared, hosts: list[str]) -> int | None:
    if "per_host" not in settings:
        return None
    declared = settings.get("hosts", {})
    return sum(
        max(int(own.get("capacity", settings["per_host"])) - len(own.get("disabled_slots", ())), 0)
        for host in hosts
        if host in declared or not settings.get("declared_hosts_only")
        for own in [declared.get(host, {})]
    )


def _is_too_late(attempt: Attempt) -> bool:
    """What follows the end of history is not known."""
    still_waits = attempt.request.still_waits
    return still_waits is not None and attempt.started >= still_waits[1] - 0.001


def _offered(
    resource: str, periods: list[Period], hosts: list[str], first: float, last: float
) -> float | None:
    total = 0.0
    for period, following in itertools.zip_longest(periods, periods[1:]):
        settings = period.settings["resources"][resource]
        limits = [settings.get("capacity"), slots_of_hosts(settings, hosts)]
        seconds = min(following.start if following else last, last) - max(period.start, first)
        if seconds > 0:
            if limits == [None, None]:
                return None
            total += seconds * min(int(limit) for limit in limits if limit is not None)
    return total


def _slot_seconds(attempts: Iterable[Attempt]) -> float:
    return sum(attempt.slots * (attempt.ended - attempt.started) for attempt in attempts)


def _waits(attempts: list[Attempt]) -> Figures:
    # A replay's clock moves by a microsecond at each step.
    waits = sorted(round(max(attempt.started - attempt.ready, 0), 4) for attempt in attempts)
    # As percentile_cont does. It wants two values.
    cuts = (
        statistics.quantiles(waits * 2 if len(waits) == 1 else waits, n=20, method="inclusive")
        if waits
        else []
    )
    return {
        "started": sum(not _is_too_late(attempt) for attempt in attempts),
        "mean_wait": statistics.fmean(waits) if waits else None,
        "median_wait": cuts[9] if waits else None,
        "p95_wait": cuts[18] if waits else None,
        "max_wait": waits[-1] if waits else None,
    }


def _by(name: str, attempts: list[Attempt], group_of: Callable[[Attempt], Any]) -> list[Figures]:
    groups = defaultdict(list)
    for attempt in attempts:
        groups[group_of(attempt)].append(attempt)
    return [
        {name: group, **_waits(groups[group]), "slot_seconds": _slot_seconds(groups[group])}
        for group in sorted(groups, key=lambda group: (group is None, group))
    ]
