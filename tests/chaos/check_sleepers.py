"""Nothing that could run is left waiting. Each check yields (what, when, evidence)."""

import math

from tests.chaos import limits

SLEEP_LIMIT = 2.0  # seconds; far above a hand-off, and below the rounds of maintenance
# Runners make no offer, models wait for a planner, a lock has no capacity, and the lab's slots
# are held back by their numbers.
_UNSEEN = ("builds", "inference", limits.PROVIDER, limits.LOCKS, limits.LAB)


def _needs(row):
    """A lease has the slots of its other resources, and a waiting request their number."""
    also = {name: n if isinstance(n, int) else len(n) for name, n in (row["also"] or {}).items()}
    return {row["resource"]: row["weight"], **also}


def _hosts(snapshot, request, places):
    if request["task"] is None:
        return [request["host"]]
    able = [w for w in snapshot["workers"] if request["resource"] in w["resources"]]
    return [worker["host"] for worker in able if worker["idle"] >= places]


def _fits(snapshot, request, host):
    cost = {"requests": 1, **(request["metadata"] or {})}
    if any(cost.get("usd", 0) > budget["remaining"] for budget in snapshot["budgets"]):
        return False
    for name, weight in _needs(request).items():
        (resource,) = (row for row in snapshot["resources"] if row["name"] == name)
        if resource["busy"] + weight > resource["capacity"]:
            return False
        for setting, column, own in (
            ("per_host", "host", host),
            ("tenant_limit", "tenant", request["tenant"]),
        ):
            held = sum(_needs(s).get(name, 0) for s in snapshot["leases"] if s[column] == own)
            if own and held + weight > limits.RESOURCES[name].get(setting, math.inf):
                return False
        for rate in snapshot["rates"]:
            applies = rate["resource"] == name and rate["tenant"] in (None, request["tenant"])
            if applies and (rate["blocked"] or rate["available"] < cost.get(rate["unit"], 0)):
                return False
    return True


def _may_hold_back(other, request):
    if other["resource"] != request["resource"]:
        return bool(_needs(other).keys() & _needs(request).keys())
    return other["position"] <= request["position"] or (
        limits.RESOURCES[request["resource"]].get("fair_share", False)
        and other["tenant"] != request["tenant"]
    )


def could_run(snapshot):
    """The requests that have a taker, fit every gate, and are behind none that does not."""
    queue = [request for request in snapshot["queue"] if request["resource"] not in _UNSEEN]
    refused = [
        r for r in queue if not all(_fits(snapshot, r, host) for host in _hosts(snapshot, r, 1))
    ]
    return [
        request
        for request in queue
        if _hosts(snapshot, request, 2)  # a worker may keep one place for another resource
        and not any(_may_hold_back(other, request) for other in refused)
    ]


def sleepers(record):
    """Once the faults are over, no request could run at every look for long."""
    since = {}
    for snapshot in record.events["snapshot"]:
        at, found = snapshot["at"], {request["id"]: request for request in could_run(snapshot)}
        since = {id: since.get(id, at) for id in found}
        for id in [id for id in found if at - since[id] >= SLEEP_LIMIT]:
            yield f"request {id} could have run for {at - since[id]:.1f} s", at, [found[id]]
            since[id] = math.inf


def wakeups(record):
    """Maintenance never finds a sleeper that could run, but for two races that it is there for.

    A budget's refund may race a refusal on another resource, and an owner may attach during a turn.
    """
    for missed in record.tables["missed_wakeups"]:
        if not missed.condition.startswith(("budget/", "owner/")):
            yield f"maintenance had to wake {missed.condition} on {missed.resource}", None, []
