"""One replay on two cores.

The second half of the demand is replayed beside the first, from an empty resource. Its start is
wrong, but a queue forgets. Once nothing waits in either, and the same jobs have run on the same
hosts since the same times, the two go on alike. The first stops there, and if that never happens
it goes on to the end by itself.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from coordinator.simulation.replay import Meet, Replayed, Scenario

LEAST_REQUESTS = 1000

# Under any other, such as fair share, a rate or devices, more matters than what runs where.
_FORGETFUL = {
    *("capacity", "per_host", "hosts", "declared_hosts_only", "tenant_limit", "tenants"),
    *("aging", "interactive_bonus", "verification_bonus", "unblock_bonus", "unblock_cap"),
    *("backfill", "default_time_limit", "max_time_limit", "max_depth", "queue_timeout"),
}


def can_halve(scenario: Scenario) -> bool:
    resources = [each for p in scenario.periods for each in p.settings["resources"].values()]
    tenants = [tenant for each in resources for tenant in each.get("tenants", {}).values()]
    return (
        len(scenario.requests) >= LEAST_REQUESTS
        and not any(period.settings["budgets"] for period in scenario.periods)
        and all(key in _FORGETFUL or not value for each in resources for key, value in each.items())
        and all(tenant.keys() <= {"slot_limit", "share"} for tenant in tenants)
    )


def in_halves(scenario: Scenario, replay: Callable[[Scenario, Meet], Replayed]) -> Replayed:
    middle = scenario.requests[len(scenario.requests) // 2].came
    later = scenario._replace(requests=[each for each in scenario.requests if each.came >= middle])
    seen: dict[tuple[float, int | None], tuple[int, int]] = {}
    met: list[tuple[int, int]] = []
    unwanted = threading.Event()

    def note(time: float, state: int | None, so_far: Replayed) -> bool:
        if state is not None:
            seen[time, state] = len(so_far.attempts), len(so_far.refusals)
        return unwanted.is_set()

    def look(time: float, state: int | None, _: Replayed) -> bool:
        if (time, state) in seen:
            met.append(seen[time, state])
        return bool(met)

    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(replay, later, note)
        try:
            first = replay(scenario, look)
        finally:
            if not met:
                unwanted.set()
    if not met:
        return first
    rest, (attempts, refusals) = second.result(), met[0]
    return Replayed(
        first.attempts + rest.attempts[attempts:], first.refusals + rest.refusals[refusals:]
    )
