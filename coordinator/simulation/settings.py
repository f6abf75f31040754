"""The settings of the past, in the form that `apply` takes."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import psycopg

from coordinator.errors import InvalidArgument
from coordinator.simulation.demand import Declared, Period
from coordinator.simulation.scratch import Connection

FOR_EVER = "50 years"
RESOURCE_KEYS = (
    *("capacity", "per_host", "tenant_limit", "fair_share", "aging", "backfill", "max_depth"),
    *("interactive_bonus", "verification_bonus", "unblock_bonus", "unblock_cap", "queue_timeout"),
    *("slots_per_device", "default_time_limit", "max_time_limit", "declared_hosts_only", "budget"),
)
BUDGET_TERMS = ("per_tenant", "period", "time_zone")  # which cannot change while it exists

_Things = dict[tuple[str, str, str | None], dict[str, Any]]
"""Settings by kind, name and part, as in the view `changes`."""


def periods_of(
    answer: dict[str, Any],
    resources: Iterable[str],
    budgets: Iterable[str],
    start: float,
    arrivals: Mapping[str | None, float] | None,
) -> list[Period]:
    """Undoes the changes in an answer of `replay_settings`, and then makes them one by one.

    `arrivals` has each tenant's first. Before that, its settings do not matter.
    """

    def matters_from(kind: str, part: str | None) -> float:
        if arrivals is None or kind == "host" or part in (None, "*"):
            return start
        return max(arrivals.get(part, math.inf), start)

    things: _Things = defaultdict(dict)
    for kind, name, part, setting, value in answer["settings"]:
        if matters_from(kind, part) < math.inf:
            things[kind, name, part][setting] = value
    terms = {name: _only(things["budget", name, None], BUDGET_TERMS) for name in budgets}
    changes = [
        change for change in answer["changes"] if change[0] > matters_from(change[1], change[3])
    ]
    for _, kind, name, part, setting, old, _ in reversed(changes):
        things[kind, name, part][setting] = old

    periods = [_period(start, things, resources, terms)]
    for at, together in itertools.groupby(sorted(changes, key=lambda c: c[0]), lambda c: c[0]):
        for _, kind, name, part, setting, _, new in together:
            things[kind, name, part][setting] = new
            if (kind, part, setting) == ("budget", None, "limits"):  # a dropped name is used again
                things[kind, name, part].pop("retired_at", None)
        periods.append(_period(at, things, resources, terms))
    return distinct(periods)


def distinct(periods: Iterable[Period]) -> list[Period]:
    return [next(same) for _, same in itertools.groupby(periods, lambda period: period[1:])]


def declare(conn: Connection, period: Period) -> None:
    resources = {
        name: {
            **settings,
            "unlimited": "capacity" not in settings,
            "strict_priority": str(settings.get("aging")).lower() in ("off", "false"),
            "notify": False,
            "lease_ttl": FOR_EVER,
        }
        for name, settings in period.settings["resources"].items()
    }
    paused = "select pause(name) from resources where name = any(%s) and state <> 'paused'"
    conn.execute(paused, [list(period.paused)])  # first, or more capacity would be given out
    budgets = {  # one that did not exist then holds nothing back
        name: settings | {"limits": settings["limits"] or {"requests": None}}
        for name, settings in period.settings["budgets"].items()
    }
    try:
        conn.execute(
            "select from apply(%s)", [json.dumps({"resources": resources, "budgets": budgets})]
        )
    except psycopg.DataError as error:
        raise InvalidArgument(error.diag.message_primary) from None
    conn.execute(paused, [list(period.paused)])
    conn.execute(
        "select resume(name) from resources where name <> all(%s) and state = 'paused'",
        [list(period.paused)],
    )


def _period(
    start: float, things: _Things, resources: Iterable[str], terms: dict[str, Declared]
) -> Period:
    declared: dict[str, Any] = {
        name: {"aging": "off"} | _only(things["resource", name, None], RESOURCE_KEYS)
        for name in resources
    }
    budgets = {name: {"limits": {}, **kept} for name, kept in terms.items()}
    for (kind, name, part), every in things.items():
        settings = _only(every, [key for key in every if key != "declared"])
        if kind == "budget":
            if name in budgets and "limits" in settings and "retired_at" not in settings:
                if part is None:
                    budgets[name]["limits"] = settings["limits"]
                else:
                    budgets[name].setdefault("tenants", {})[part] = settings["limits"]
        elif kind == "resource" or name not in declared:
            continue
        elif kind == "host":
            if (settings or every.get("declared")) and "per_host" in declared[name]:
                declared[name].setdefault("hosts", {})[part] = settings
        elif part is None:
            declared[name] |= settings
        elif settings and kind == "rate" and part == "*":
            declared[name]["tenant_rate"] = settings
        elif settings:
            declared[name].setdefault("tenants", {}).setdefault(part, {}).update(settings)
    paused = (name for name in declared if things["resource", name, None].get("state") == "paused")
    return Period(start, {"resources": declared, "budgets": budgets}, frozenset(paused))


def _only(settings: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: settings[key] for key in keys if settings.get(key) is not None}
