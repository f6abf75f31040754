"""Nothing scarce is over-used, or left idle. Each check yields (what, when, evidence).

Exclusion is checked twice: over the database's history, and over the stretches of time in which
clients were sure of their leases.
"""

import bisect
import collections
import itertools
import math
from typing import Any, NamedTuple

from tests.chaos import limits

IDLE_LIMIT = 3.0  # seconds; far above a hand-off, even on a machine that is short of CPU
_PERMIT_BLUR = 0.1  # a permit's time is known only to lie within its call


class Use(NamedTuple):
    start: float
    end: float
    amount: float
    evidence: Any


def excesses(uses, limit_at):
    """Each start that takes the amount in use past the limit."""
    uses = [use for use in uses if use.end > use.start]
    # At equal times ends come first: a turn frees slots and gives them out at one instant.
    moments = [(use.start, 1, n) for n, use in enumerate(uses)]
    moments += [(use.end, 0, n) for n, use in enumerate(uses)]
    total, open_uses = 0, {}
    for at, starts, n in sorted(moments):
        if not starts:
            total -= open_uses.pop(n).amount
            continue
        open_uses[n] = uses[n]
        total += uses[n].amount
        if total > (limit := limit_at(at)):
            yield total, limit, at, [use.evidence for use in open_uses.values()]


def moving_limit(record, name):
    """The highest value that a limit may have had at a time."""
    changes = [change for change in record.tables["limit_changes"] if change.name == name]
    ends = [change.ended for change in changes]

    def limit_at(at):
        done = max(bisect.bisect_right(ends, at), 1)
        under_way = [change.value for change in changes[done : done + 1] if change.began <= at]
        return max([changes[done - 1].value, *under_way])

    return limit_at


def _capacity_at(record, resource):
    if any(change.name == resource for change in record.tables["limit_changes"]):
        return moving_limit(record, resource)
    return lambda _: limits.RESOURCES[resource].get("capacity", math.inf)


class Occupation(NamedTuple):
    resource: str
    host: str | None
    tenant: str | None
    slots: list
    start: float
    end: float
    evidence: Any


def _occupations(source, host, tenant, start, end):
    for resource, held in {source.resource: source.slots, **(source.also or {})}.items():
        where = host if "per_host" in limits.RESOURCES[resource] else None
        yield Occupation(resource, where, tenant, held or [], start, end, source)


def recorded(record):
    for a in record.attempts:
        if a.token is not None:
            yield from _occupations(a, a.host, a.tenant, a.start, a.finished)


def seen(record):
    for a in record.attempts:
        if (hold := record.holds.get((a.id, a.token))) and hold.until is not None:
            yield from _occupations(hold, a.host, a.tenant, hold.since, hold.until)


def capacity(record):
    """No admission passes a capacity, a host's slots or a tenant's limit."""
    for view in (recorded, seen):
        pools = collections.defaultdict(list)
        for o in view(record):
            use, settings = (
                Use(o.start, o.end, len(o.slots), o.evidence),
                limits.RESOURCES[o.resource],
            )
            pools[o.resource, "capacity", ""].append(use)
            if "per_host" in settings:
                pools[o.resource, "per_host", o.host].append(use)
            if "tenant_limit" in settings and o.tenant:
                pools[o.resource, "tenant_limit", o.tenant].append(use)
        for (resource, setting, whose), uses in pools.items():
            limit_at = _capacity_at(record, resource)
            if setting != "capacity":
                limit_at = _always(limits.RESOURCES[resource][setting])
            elif view is seen:  # a client may take up a grant after the capacity was lowered
                limit_at = _always(_highest_capacity(record, resource))
            for total, limit, at, evidence in excesses(uses, limit_at):
                what = f"{total} slots of {resource} held, over the {setting} of {limit} {whose}"
                yield what.rstrip(), at, evidence


def _always(limit):
    return lambda _: limit


def _highest_capacity(record, resource):
    changes = [c.value for c in record.tables["limit_changes"] if c.name == resource]
    return max([limits.RESOURCES[resource].get("capacity", math.inf), *changes])


def _by_slot(occupations):
    holders = collections.defaultdict(list)
    for o in occupations:
        for slot in o.slots:
            holders[o.resource, o.host, slot].append(o)
    for (resource, host, slot), found in holders.items():
        name = f"slot {slot} of {resource}" + (f" on {host}" if host else "")
        yield name, sorted(found, key=lambda o: (o.start, o.end))


def slots(record):
    """No slot has two valid holders, and no grant is taken up twice."""
    for view in (recorded, seen):
        for name, holders in _by_slot(view(record)):
            for first, second in itertools.pairwise(holders):
                if second.start < first.end:
                    yield f"{name} has two holders", second.start, [first.evidence, second.evidence]
    capacities = {name: _capacity_at(record, name) for name in limits.RESOURCES}
    for a in record.attempts:
        if a.token is not None and (limit := capacities[a.resource](a.admitted)) < math.inf:
            held = set(a.slots or ())
            if len(held) != a.weight or min(held) < 0 or max(held) >= limit:
                yield f"wrong slots for weight {a.weight} and capacity {limit}", a.admitted, [a]
    for event in record.events["delivered_twice"]:
        yield "one grant was taken up twice", event["second"].since, list(event.values())


def tokens(record):
    """They only rise, for each resource and for the holders of each slot."""
    granted = collections.defaultdict(list)
    for a in record.attempts:
        if a.token is not None:
            granted[a.resource].append(a)
    for resource, attempts in granted.items():
        attempts.sort(key=lambda a: (a.admitted, a.token))
        for first, second in itertools.pairwise(attempts):
            if second.token <= first.token:
                yield f"a token of {resource} did not rise", second.admitted, [first, second]
    for name, holders in _by_slot(seen(record)):
        for first, second in itertools.pairwise(holders):
            if second.evidence.token <= first.evidence.token:
                evidence = [first.evidence, second.evidence]
                yield f"a token of {name} did not rise", second.start, evidence


def _overdrafts(draws, per_second, burst):
    """Replays a token bucket."""
    level, last, recent = burst, -math.inf, collections.deque(maxlen=6)
    for at, amount, evidence in sorted(draws, key=lambda draw: draw[0]):
        level = min(burst, level + (at - last) * per_second) - amount
        last = at
        recent.append(evidence)
        if level < -per_second * 1e-5:  # times are rounded to microseconds
            yield at, list(recent)
            level = 0


def rates(record):
    for resource in limits.RATES:
        yield from _rates_of(record, resource)


def _rates_of(record, resource):
    admitted = [a for a in record.attempts if a.resource == resource and a.token is not None]
    tenant_of = {a.id: a.tenant for a in admitted}
    permits = [p for p in record.events["permit"] if p["at"] - p["since"] <= _PERMIT_BLUR]
    permits = [p for p in permits if p["id"] in tenant_of]
    for unit, per_tenant, per_second, burst in limits.RATES[resource]:
        for tenant in limits.TENANTS if per_tenant else [None]:
            draws = [
                (a.admitted, 1 if unit == "requests" else a.metadata[unit], a)
                for a in admitted
                if tenant in (None, a.tenant)
                and (unit == "requests" or a.cause != "backpressure")
                # One that only replayed got its estimate back.
                and not (a.state == "suspended" and a.attempt > 1)
            ]
            further = [
                (p["at"], 1, p)
                for p in permits
                if unit == "requests" and tenant in (None, tenant_of[p["id"]])
            ]
            for at, evidence in itertools.chain(
                _overdrafts(draws, per_second, burst),
                _overdrafts(draws + further, per_second, burst + per_second * _PERMIT_BLUR),
            ):
                yield f"over {per_second} {unit} a second, for {tenant or 'all'}", at, evidence


def _loaded_models(record):
    """From the decision to load until the agent has seen the memory freed."""
    since = {}
    for e in record.tables["model_events"]:
        if e.event in ("load_started", "found"):
            since.setdefault(e.model, e.at)
        elif e.event == "unloaded" and e.model in since:
            yield e.model, since.pop(e.model), e.at
    for model, start in since.items():
        yield model, start, math.inf


def memory(record):
    """It is summed over the record, and over the model servers that were really alive."""
    granted = [a for a in record.attempts if a.resource == "inference" and a.token is not None]
    planned = [
        Use(start, end, limits.MODELS[model], f"recorded: {model} loaded, {start:.6f} to {end:.6f}")
        for model, start, end in _loaded_models(record)
    ]
    plain = [a for a in granted if "memory" in (a.metadata or ())]
    planned += [Use(a.start, a.finished, a.metadata["memory"], a) for a in plain]
    processes = {(e["pid"], e["since"]): e for e in record.events["resident"]}
    real = [Use(e["since"], e["at"], limits.MODELS[e["model"]], e) for e in processes.values()]
    real += [
        Use(h.since, h.until, h.memory, h) for h in record.holds.values() if h.memory and h.until
    ]
    for uses in (planned, real):
        for total, limit, at, evidence in excesses(uses, _always(limits.MEMORY)):
            yield f"{total} bytes in use, of {limit}", at, evidence
    for model in limits.MODELS:
        leases = [Use(a.admitted, a.finished, 1, a) for a in granted if a.model == model]
        calls = [
            Use(e["since"], e["at"], 1, e) for e in record.events["served"] if e["model"] == model
        ]
        for uses in (leases, calls):
            for total, limit, at, evidence in excesses(uses, _always(limits.PARALLEL)):
                yield f"{total} calls at once on {model}, which takes {limit}", at, evidence


def idle(record):
    """Once the faults are over, a resource does not go long without admitting one who fits."""
    start, end = record.calm
    late = [a for a in record.attempts if a.finished > start]
    for resource, settings in limits.RESOURCES.items():
        if "capacity" not in settings:
            continue
        users = [a for a in late if resource == a.resource or resource in (a.also or ())]
        admissions = sorted(a.admitted for a in users if a.token and start < a.admitted < end)
        for last, following in itertools.pairwise([start, *admissions, end]):
            if (at := following - IDLE_LIMIT) <= last:
                continue
            holders = [a for a in users if a.token and a.admitted <= at < a.finished]
            waiters = [a for a in users if a.token and a.ready <= at and a.admitted >= following]
            waiters = [a for a in waiters if not a.serial_key]  # which may not have had the turn
            free = _capacity_at(record, resource)(at) - sum(a.weight for a in holders)
            if any(a.weight > max(free, 1) or a.also for a in waiters):
                continue  # slots may be held back for it
            for waiter in waiters:
                if waiter.weight <= free and _within_share(waiter, holders, settings):
                    what = f"{free} slots of {resource} idled for {IDLE_LIMIT:g} s beside a waiter"
                    yield what, following, [*holders, f"waiting from {waiter.ready:.6f}:", waiter]
                    break


def _within_share(waiter, holders, settings):
    return all(
        sum(getattr(a, field) == getattr(waiter, field) for a in holders) < settings[setting]
        for field, setting in (("tenant", "tenant_limit"), ("host", "per_host"))
        if setting in settings
    )
