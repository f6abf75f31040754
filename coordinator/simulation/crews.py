"""The workers of a replay.

History says who ran each job, but not when a worker was there and idle, nor how many more jobs it
would have taken. So there are three guesses, and study.py keeps the one that explains the past.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from coordinator.simulation.demand import Attempt, Demand, Shift
from coordinator.simulation.figures import peak

AMPLE = 10_000  # the most that `exchange` takes
_LAST_PART = 0.1

Guess = Literal["ample", "present", "limited"]
"""Workers were always there with room; or only while they ran jobs; or no more than they ran."""


class Crew(NamedTuple):
    """The workers of one host, or of all if hosts do not matter, as one worker."""

    host: str | None
    resource: str
    tasks: frozenset[str]
    places: tuple[tuple[float, int], ...]
    """From each of these times on, it runs so many jobs at once."""


def hire(demand: Demand, guess: Guess, hosts: list[str], concurrency: int | None) -> list[Crew]:
    """Without `hosts`, it does not matter where a job runs."""
    ample = _ample(demand, hosts, concurrency or AMPLE)
    if guess == "ample" or concurrency:
        return ample
    kept = {None, *hosts}
    crews = [
        crew for crew in _as_seen(demand, bool(hosts), guess == "limited") if crew.host in kept
    ]
    staffed = {(crew.resource, task) for crew in crews for task in crew.tasks}
    for crew in ample:
        is_new = crew.host is not None and crew.host not in demand.hosts
        if is_new or any((crew.resource, task) not in staffed for task in crew.tasks):
            crews.append(crew)
    return crews


def runs_more_at_once(attempts: list[Attempt], past: list[Attempt]) -> bool:
    """Whether more jobs run at once than ever did, in all or of some task."""

    def peaks(attempts: list[Attempt]) -> Counter[str | None]:
        spans = defaultdict(list)
        for attempt in attempts:
            for key in (None, attempt.request.task) if attempt.request.task else ():
                spans[key].append((attempt.started, attempt.ended, 1))
        return Counter({key: peak(each) for key, each in spans.items()})

    return bool(peaks(attempts) - peaks(past))


def _ample(demand: Demand, hosts: list[str], places: int) -> list[Crew]:
    """Always there. A host that has been busy serves only the resources that it ran jobs of."""
    served = {(shift.host, shift.resource) for shift in demand.shifts}
    busy = {host for host, _ in served} | {each.options.get("host") for each in demand.requests}
    crews = []
    for resource, tasks in _tasks(demand).items():
        able = [host for host in hosts if (host, resource) in served or host not in busy]
        everywhere: Sequence[str | None] = able or hosts or [None]
        crews += [Crew(host, resource, tasks, ((demand.start, places),)) for host in everywhere]
    return crews


def _as_seen(demand: Demand, by_host: bool, limited: bool) -> list[Crew]:
    """Each worker is there from its first job to its last.

    If `limited`, it also keeps to the tasks that it ran, and to the most that it ran at once.
    """
    tasks = _tasks(demand)
    workers = defaultdict(list)
    for shift in demand.shifts:
        workers[shift.worker, shift.host if by_host else None, shift.resource].append(shift)
    pools = _pools(workers.values()) if limited else {}
    crews = defaultdict(list)
    for (_, host, resource), shifts in workers.items():
        runs = pools.get((resource, shifts[0].task), tasks.get(resource, frozenset()))
        span = min(shift.started for shift in shifts), max(shift.ended for shift in shifts)
        most = max(peak((shift.started, shift.ended, 1) for shift in shifts), 1)
        crews[host, resource, runs].append((*span, most if limited else AMPLE))

    # A worker that was there near the end stays, for a replay that takes longer than the past did.
    last = max((shift.started for shift in demand.shifts), default=demand.start)
    late = last - _LAST_PART * (last - demand.start)
    found = [Crew(*key, _places(spans, late)) for key, spans in crews.items()]
    for resource, all_tasks in tasks.items():
        for task in all_tasks.difference(*(c.tasks for c in found if c.resource == resource)):
            host = next(iter(demand.hosts), None) if by_host else None  # nobody was seen to run it
            found.append(Crew(host, resource, frozenset([task]), ((last, 1),)))
    return _with_last_workers(found)


def _tasks(demand: Demand) -> dict[str, frozenset[str]]:
    tasks = defaultdict(set)
    for request in demand.requests:
        if request.task is not None:
            tasks[request.resource].add(request.task)
    return {resource: frozenset(names) for resource, names in tasks.items()}


def _pools(workers: Iterable[list[Shift]]) -> dict[tuple[str, str], frozenset[str]]:
    """Tasks that have a worker in common are taken to have all their workers in common."""
    pools: dict[tuple[str, str], frozenset[str]] = {}
    for shifts in workers:
        keys = {(shift.resource, shift.task) for shift in shifts}
        pool = frozenset().union(*{pools.get(key, frozenset([key[1]])) for key in keys})
        pools.update({(shifts[0].resource, task): pool for task in pool})
    return pools


def _places(spans: list[tuple[float, float, int]], late: float) -> tuple[tuple[float, int], ...]:
    newest = max(start for start, _, _ in spans)
    steps = sorted(
        [(start, places) for start, _, places in spans]
        + [(end, -places) for _, end, places in spans if end < max(late, newest)]
    )
    totals = (min(total, AMPLE) for total in itertools.accumulate(step for _, step in steps))
    changes = dict(zip((at for at, _ in steps), totals, strict=True))
    return tuple(next(same) for _, same in itertools.groupby(changes.items(), lambda each: each[1]))


def _with_last_workers(crews: list[Crew]) -> list[Crew]:
    """The last worker of some tasks stays too, or those of them that are left would never run."""
    last: dict[tuple[str, frozenset[str]], Crew] = {}
    for crew in sorted(crews, key=lambda crew: (crew.places[-1][1] > 0, crew.places[-1][0])):
        last[crew.resource, crew.tasks] = crew
    return [
        crew._replace(places=crew.places[:-1])
        if crew is last[crew.resource, crew.tasks] and crew.places[-1][1] == 0
        else crew
        for crew in crews
    ]
