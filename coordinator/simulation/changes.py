"""The settings that a user asks about, and the demand and periods that they lead to."""

import copy
import dataclasses
import difflib
import itertools
import math
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from coordinator.durations import parse_seconds
from coordinator.errors import InvalidArgument, TooLarge
from coordinator.simulation.crews import AMPLE
from coordinator.simulation.demand import Declared, Demand, Period, Request
from coordinator.simulation.settings import BUDGET_TERMS, RESOURCE_KEYS, distinct

MAX_POINTS = 64
MAX_HOSTS = 10_000

_OF_RESOURCES = (*RESOURCE_KEYS, "rate", "burst", "tenant_rate")
_OF_REQUESTS = ("preemptible", "time_limit", "priority")
_KEYS = {
    "": (*_OF_RESOURCES, "hosts", "concurrency", "preemptible", "time_limit"),
    "tenants": ("share", "slot_limit", "rate", "burst", *_OF_REQUESTS),
    "hosts": ("capacity", "tags", "disabled_slots"),
    "resources": _OF_RESOURCES,
}
_LISTS = ("tags", "disabled_slots")
_NOTHING = ("none", "null", "unlimited", "off")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Key(NamedTuple):
    """Such as capacity, or tenants.acme.share."""

    group: str
    name: str
    setting: str

    def __str__(self) -> str:
        return ".".join(filter(None, self))


Point = dict[Key, Any]
"""One value for each setting that was asked about."""


class Variant(NamedTuple):
    requests: list[Request]
    periods: list[Period]
    hosts: list[str]
    concurrency: int | None = None


def points_of(asked: Mapping[str, Any]) -> list[Point]:
    """Every combination of the values, where a list has several."""
    choices: dict[Key, list[Any]] = {}
    for text, value in asked.items():
        if (key := _key(text)) in choices:
            raise InvalidArgument(f"{key} is given twice")
        several = isinstance(value, list | tuple | range)
        if several and key.setting in _LISTS:
            several = len(value) == 1 or any(isinstance(each, list | tuple) for each in value)
        choices[key] = [_plain(each) for each in (value[: MAX_POINTS + 1] if several else [value])]
        if not choices[key] or "" in choices[key]:
            raise InvalidArgument(f"{key} needs a value; `none` takes a setting off")
    if math.prod(map(len, choices.values())) > MAX_POINTS:
        raise TooLarge(f"these values make more than the limit of {MAX_POINTS} replays")
    combinations = itertools.product(*choices.values()) if choices else ()
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def variants_of(demand: Demand, points: list[Point]) -> list[Variant]:
    """What is asked holds from the first moment to the last."""
    counts = [_count(point, "hosts", MAX_HOSTS) or len(demand.hosts) for point in points]
    added = [f"new-{n + 1}" for n in range(max(counts, default=0) - len(demand.hosts))]
    variants = []
    for point, count in zip(points, counts, strict=True):
        hosts = (demand.hosts + added)[:count]
        periods = [_changed(period, demand, hosts, point) for period in demand.periods]
        own = [period.settings["resources"][demand.resource] for period in periods]
        _check(demand, point, demand.hosts + added, own)
        requests = _changed_requests(demand, point, hosts if is_by_host(periods) else [])
        concurrency = _count(point, "concurrency", AMPLE)
        variants.append(Variant(requests, distinct(periods), hosts, concurrency))
    return variants


def is_by_host(periods: list[Period]) -> bool:
    return any("per_host" in each for each in periods[-1].settings["resources"].values())


def label_of(settings: Mapping[Any, Any]) -> str:
    return " ".join(f"{key}={text_of(value)}" for key, value in settings.items())


def text_of(value: object) -> str:
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _key(text: str) -> Key:
    head, _, setting = text.strip().rpartition(".")
    group, _, name = head.partition(".")
    key = Key(group.lower(), name, setting.lower().replace("-", "_"))
    if bool(group) != bool(name) or key.group not in (*_KEYS, "budgets"):
        raise InvalidArgument(
            f"{text!r} is not a setting: that of a tenant, a host, a budget or another resource is"
            " written as in tenants.NAME.share, hosts.NAME.capacity, budgets.NAME.tokens or"
            " resources.NAME.capacity"
        )
    if key.group != "budgets" and key.setting not in (known := _KEYS[key.group]):
        meant = {"unlimited": ["capacity=none"], "strict_priority": ["aging=off"]}.get(key.setting)
        if not key.group and key.setting in _KEYS["tenants"]:
            meant = [f"tenants.NAME.{key.setting}"]
        meant = meant or difflib.get_close_matches(key.setting, known, 1)
        hint = f"did you mean {meant[0]}?" if meant else f"these are: {', '.join(known)}"
        raise InvalidArgument(f"{text!r} is not a setting that can be replayed; {hint}")
    return key


def _plain(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    return value.strip() if isinstance(value, str) else value


def _is_nothing(value: object) -> bool:
    return value is None or str(value).lower() in _NOTHING


def _count(point: Point, setting: str, most: int) -> int | None:
    if (key := Key("", "", setting)) not in point:
        return None
    if setting == "concurrency" and _is_nothing(point[key]):
        return most
    return _whole(key, point[key], 1, most)


def _whole(key: Key, value: object, least: int, most: int) -> int:
    if not re.fullmatch(r"-?[0-9]{1,10}", str(value)) or not least <= int(str(value)) <= most:
        raise InvalidArgument(f"{key} must be a whole number from {least} to {most}, not {value!r}")
    return int(str(value))


def _changed(period: Period, demand: Demand, hosts: list[str], point: Point) -> Period:
    settings = copy.deepcopy(period.settings)
    own = settings["resources"][demand.resource]
    for key, value in point.items():
        if key.group == "budgets":
            table = settings["budgets"].setdefault(key.name, {"limits": {}})
            table = table if key.setting in BUDGET_TERMS else table["limits"]
        elif key.setting in ("hosts", "concurrency", *_OF_REQUESTS):
            continue
        elif key.group == "resources":
            table = settings["resources"].get(key.name, {})
        else:
            table = own.setdefault(key.group, {}).setdefault(key.name, {}) if key.group else own
        if key.setting == "rate":  # these were made for the old one
            for other in ("burst", "adaptive", "initial_rate", "min_rate", "max_rate", "step"):
                if key._replace(setting=other) not in point:
                    table.pop(other, None)
        if key.setting in _LISTS and not isinstance(value, list | tuple):
            table[key.setting] = [] if _is_nothing(value) else [value]
        elif not _is_nothing(value):
            table[key.setting] = value
        elif key.setting == "aging":
            table["aging"] = "off"
        else:
            table.pop(key.setting, None)

    for each in settings["resources"].values():
        declared = each.pop("hosts", {})
        if "per_host" in each:
            usual = {"tags": declared.get(next(iter(demand.hosts), None), {}).get("tags", [])}
            added = [host for host in hosts if host not in demand.hosts]
            each["hosts"] = declared | {host: usual | declared.get(host, {}) for host in added}
        else:
            each.pop("declared_hosts_only", None)
    return period._replace(settings=settings)


def _check(demand: Demand, point: Point, hosts: list[str], own: list[Declared]) -> None:
    """Refuses what could have no effect."""
    budgets = {*demand.periods[-1].settings["budgets"], *(each.get("budget") for each in own)}
    known: dict[str, set[Any]] = {
        "tenants": {request.options.get("tenant") for request in demand.requests},
        "hosts": set(hosts),
        "budgets": budgets,
        "resources": set(demand.periods[-1].settings["resources"]),
    }
    for key in point:
        if key.group and key.name not in known[key.group]:
            names = sorted(filter(None, known[key.group]))
            some = ", ".join(names[:10]) + ", …" * (len(names) > 10) or "none"
            raise InvalidArgument(f"{key}: no such {key.group[:-1]} takes part; there are {some}")
        if key.group == "budgets" and key.setting not in (kinds := _kinds(demand, key.name)):
            raise InvalidArgument(f"{key}: nothing is charged so; there are {', '.join(kinds)}")
        if key.setting == "share" and not any(each.get("fair_share") for each in own):
            raise InvalidArgument(f"{key} has no effect without fair_share=true")
        if "hosts" in (key.group, key.setting) and "per_host" not in own[-1]:
            raise InvalidArgument(f"{key} has no effect without per_host")
        if key.setting == "concurrency" and not any(each.task for each in demand.requests):
            raise InvalidArgument("concurrency has no effect on tickets, and there are no jobs")
    if "per_host" in own[-1] and not hosts:
        raise InvalidArgument("slots are per host, and no host is known: set hosts, as in hosts=4")


def _kinds(demand: Demand, budget: str) -> list[str]:
    kinds = {"requests", *demand.periods[-1].settings["budgets"].get(budget, {}).get("limits", ())}
    for request in demand.requests:
        kinds.update(request.options.get("cost", ()), *(work.usage or () for work in request.work))
    if kinds & {"input_tokens", "output_tokens"}:
        kinds.add("tokens")
    return [*sorted(kinds), *BUDGET_TERMS]


def _changed_requests(demand: Demand, point: Point, hosts: list[str]) -> list[Request]:
    keys = [key for key in point if key.group != "budgets" and key.setting in _OF_REQUESTS]
    keys.sort()  # a tenant's own come last, and win
    kept, elsewhere = set(hosts), itertools.cycle(hosts)
    moved: dict[str | None, str] = {}
    copies: dict[Request, Request] = {}
    for request in demand.requests:
        options = request.options
        for key in keys:
            if request.resource == demand.resource and key.name in ("", options.get("tenant")):
                name, value = _option(key, point[key], request)
                options = {k: v for k, v in (options | {name: value}).items() if v is not None}
        if hosts and request.task is None and (host := options.get("host")) not in kept:
            if host not in moved:
                moved[host] = next(elsewhere)
            options = options | {"host": moved[host]}
        after = [copies[other] for other in request.after if other in copies]
        copies[request] = dataclasses.replace(request, options=options, after=after)
    return list(copies.values())


def _option(key: Key, value: Any, request: Request) -> tuple[str, Any]:
    if key.setting == "priority":
        return "priority", _whole(key, value, -(2**31), 2**31 - 1)
    if key.setting == "preemptible":
        if str(value).lower() not in _TRUTHS:
            raise InvalidArgument(f"{key} must be true or false, not {value!r}")
        return "preemptible", _TRUTHS[str(value).lower()] or None
    name = "timeout" if request.task else "time_limit"
    if _is_nothing(value):
        return name, None
    times = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?x", str(value).lower())
    try:
        amount = float(times[1]) if times else parse_seconds(value)
    except ValueError as error:
        raise InvalidArgument(f"{key}: {error}, nor a multiple of the run such as 3x") from None
    if not amount:
        raise InvalidArgument(f"{key} must be above 0; `none` takes it off")
    return name, max(amount * (max(work.seconds for work in request.work) if times else 1), 0.001)
