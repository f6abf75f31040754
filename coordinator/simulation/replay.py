"""One replay: plays the clients and the workers, and leaves every decision to the SQL."""

import heapq
import itertools
import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from coordinator.simulation.crews import AMPLE, Crew
from coordinator.simulation.demand import Attempt, Period, Request
from coordinator.simulation.scratch import Connection
from coordinator.simulation.settings import FOR_EVER, declare

_MICROSECONDS = 1_000_000
# A transaction saves setting the SQL up for each step, and costs the dead rows that it keeps.
_STEPS_PER_COMMIT = 16
_STEPS_PER_VACUUM = 2048
# With nothing left to come or to end, alarms are heeded while they still get something started.
_MOST_IDLE_ALARMS = 1000
_LONGEST_SILENCE = 400 * 86400 * _MICROSECONDS
_VACUUM = "vacuum (truncate off) _waiting, _lease, _lane, _arrival, _ledger, _worker, _host, _mark"
_VACUUM += ", _wait, _running, _promise, _tenant"


class Scenario(NamedTuple):
    resource: str
    requests: list[Request]
    periods: list[Period]
    crews: list[Crew]
    limits: dict[tuple[str, str], dict[str, Any]]


class Replayed(NamedTuple):
    attempts: list[Attempt]
    refusals: Counter[str]


@dataclass(slots=True)
class _Worker:
    name: str
    host: str | None
    places: int = 0
    running: int = 0
    seen: int = 0


@dataclass(slots=True)
class _Lease:
    id: int
    token: int
    worker: _Worker | None
    job: int
    """Its own id, or that of the gang which it is a member of."""
    started: int
    lost: bool
    preempted: bool = False


class Replay:
    def __init__(self, conn: Connection, scenario: Scenario, report: Callable[[int], None]) -> None:
        self._conn = conn
        self._cursor = conn.cursor()
        self._scenario = scenario
        self._report = report
        self._now = _ticks(scenario.periods[0].start)
        self._alarm: int | None = None
        self._events: list[tuple[int, int, Callable[..., None], Any]] = []
        self._order = itertools.count()
        self._chance = random.Random(0)
        self._workers: dict[str, _Worker] = {}
        self._able: dict[str, list[_Worker]] = defaultdict(list)
        self._tasks: dict[tuple[str, str], str] = {}
        self._requests: dict[int, Request] = {}
        self._ids: dict[Request, int] = {}
        self._done: Counter[int] = Counter()
        self._leases: dict[int, _Lease] = {}
        self._members: Counter[int] = Counter()
        self._latest: dict[int, int] = {}
        self._attempts: list[Attempt] = []
        self._refusals: Counter[str] = Counter()
        self._steps = 0

    def run(self) -> Replayed:
        first, *later = self._scenario.periods
        self._conn.execute("begin")
        self._declare(first)
        for period in later:
            self._at(period.start, self._declare, period)
        for crew in self._scenario.crews:
            self._hire(crew)
        for came, together in itertools.groupby(self._scenario.requests, lambda each: each.came):
            self._at(max(came, first.start), self._arrive, list(together))

        idle_alarms = 0
        while self._events or self._may_still_start(idle_alarms):
            started = len(self._attempts)
            if self._events and (self._alarm is None or self._events[0][0] <= self._alarm):
                at, _, happen, subject = heapq.heappop(self._events)
                self._now = max(self._now, at)
                happen(subject)
            else:
                self._now = max(self._now, self._alarm or 0)
                self._step({})
            idle_alarms = 0 if self._events or len(self._attempts) > started else idle_alarms + 1
        self._conn.execute("commit")
        return Replayed(self._attempts, self._refusals)

    def _may_still_start(self, idle_alarms: int) -> bool:
        soon = self._alarm is not None and self._alarm < self._now + _LONGEST_SILENCE
        return soon and idle_alarms < _MOST_IDLE_ALARMS

    def _at(self, time: float, happen: Callable[..., None], subject: object) -> None:
        heapq.heappush(self._events, (_ticks(time), next(self._order), happen, subject))

    def _declare(self, period: Period) -> None:
        self._now += 1
        self._conn.execute("select set_config('replay.microseconds', %s, false)", [str(self._now)])
        declare(self._conn, period)
        self._step({}, moves=False)

    def _hire(self, crew: Crew) -> None:
        worker = _Worker(f"worker-{len(self._workers)}", crew.host)
        self._workers[worker.name] = worker
        tasks = {
            self._task(crew.resource, task): self._scenario.limits.get((crew.resource, task), {})
            for task in sorted(crew.tasks)
        }
        self._conn.execute(
            "select register_worker(%s, %s, %s, %s, %s)",
            [worker.name, [crew.resource], json.dumps(tasks), crew.host, FOR_EVER],
        )
        for task in tasks:
            self._able[task].append(worker)
        for time, places in crew.places:
            self._at(time, self._change_places, (worker, places))

    def _task(self, resource: str, task: str) -> str:
        """Some names mean something, such as those of commands and batches. These do not."""
        return self._tasks.setdefault((resource, task), f"task-{len(self._tasks)}")

    def _change_places(self, change: tuple[_Worker, int]) -> None:
        worker, places = change
        worker.places = places
        self._step(self._exchange(worker))

    def _exchange(self, worker: _Worker, *finished: dict[str, Any]) -> dict[str, Any]:
        want = AMPLE if worker.places == AMPLE else max(worker.places - worker.running, 0)
        return {"worker": worker.name, "finished": finished, "want": want, "seen": worker.seen}

    def _arrive(self, requests: list[Request]) -> None:
        # One that depends on another of these needs its id.
        for _, group in itertools.groupby(requests, lambda r: (r.resource, r if r.after else None)):
            self._enqueue(list(group))
        self._report(len(requests))

    def _enqueue(self, requests: list[Request]) -> None:
        arrivals = [self._as_arrival(request) for request in requests]
        # As an enqueue does, this wakes one idle worker, whose turn grants to all. Which one is
        # luck, so it is the one that had the luck then.
        idle = [w for w in self._able.get(arrivals[0]["task"], ()) if w.running < w.places]
        idle = [worker for worker in idle if worker.host == requests[0].ran_on] or idle
        call = self._exchange(self._chance.choice(idle)) if idle else {"turn": requests[0].resource}
        self._step({"arrivals": arrivals, **call}, requests)

    def _as_arrival(self, request: Request) -> dict[str, Any]:
        options = request.options if request.task else request.options | {"owner": "client"}
        if after := [self._ids[other] for other in request.after if other in self._ids]:
            options = options | {"depends_on": after, "on_dependency_failure": "run"}
        return {
            "resource": request.resource,
            "task": request.task and self._task(request.resource, request.task),
            "options": options,
            "came": _ticks(request.came),
        }

    def _withdraw(self, id: int) -> None:
        if id not in self._latest:
            self._step({"withdraw": id})

    def _end(self, lease: _Lease) -> None:
        if self._leases.get(lease.id) is not lease:  # it was preempted before its time
            return
        del self._leases[lease.id]
        work = self._requests[lease.job].work
        number = self._done[lease.job]
        ending: dict[str, Any] = {"id": lease.id, "token": lease.token}
        if lease.preempted:
            ending["state"] = "interrupted"
        elif number + 1 < len(work) and (not lease.lost or work[number].timed_out):
            ending["state"] = "suspended" if work[number].suspends else "failed"
            ending |= {"retry": True, "spend": False}
            ending["delay"] = work[number].pause
        if work[number].usage and not lease.preempted and lease.id == lease.job:
            ending["usage"] = work[number].usage

        self._members[lease.job] -= 1
        if not self._members[lease.job]:
            self._done[lease.job] += not lease.preempted
            attempt = self._attempts[place := self._latest[lease.job]]
            lost = lease.lost or lease.preempted
            self._attempts[place] = attempt._replace(ended=self._now / _MICROSECONDS, lost=lost)
        if lease.worker is None:
            self._step({"finished": [ending]})
        else:
            lease.worker.running -= 1
            self._step(self._exchange(lease.worker, ending))

    def _step(
        self, event: dict[str, Any], arrivals: list[Request] | None = None, moves: bool = True
    ) -> None:
        self._now += moves  # so that a grant's time tells which step made it
        self._cursor.execute(
            "select _replay_step(%s::bigint, %s::jsonb)", [self._now, json.dumps(event)]
        )
        [[(ids, grants, stopped, self._alarm)]] = self._cursor.fetchall()
        for request, id in zip(arrivals or (), ids, strict=True):
            self._accept(request, id)
        for grant in grants or ():
            self._start(*grant)
        for id in stopped or ():
            if (lease := self._leases.get(id)) and not lease.preempted:
                lease.preempted = self._preempts(lease)
        self._tidy()

    def _preempts(self, lease: _Lease) -> bool:
        """A member is also told to stop when another has failed, which is then no preemption."""
        if any(at <= self._now and it is lease for at, _, _, it in self._events[:1]):
            return False
        self._at(self._now / _MICROSECONDS, self._end, lease)
        return True

    def _accept(self, request: Request, id: int | str) -> None:
        if isinstance(id, str):
            self._refusals[id] += 1
            return
        self._requests[id] = request
        self._ids[request] = id
        if request.left is not None:
            self._at(request.left, self._withdraw, id)

    def _start(
        self, id: int, token: int, owner: str | None, delivery: int | None, *facts: Any
    ) -> None:
        weight, waited, gang, limit, lasts = facts
        job = gang or id
        request = self._requests[job]
        now = self._now / _MICROSECONDS
        if gang is None:
            slots = request.slots_of(self._scenario.resource)
            self._report(id not in self._latest)
            self._latest[id] = len(self._attempts)
            self._attempts.append(Attempt(request, now - waited, now, now, slots))
        if weight == 0:  # a gang's job, which ends with its members
            return
        worker = self._workers[owner] if owner and delivery else None
        if worker is not None:
            worker.running += 1
            worker.seen = max(worker.seen, delivery or 0)
        work = request.work[self._done[job]]
        own = request.options.get("timeout", request.options.get("time_limit"))
        # It did run this long under its own limit, and so only another cuts it short.
        seconds = min(work.seconds, limit if limit and limit != own else lasts or work.seconds)
        lost = work.timed_out or seconds < work.seconds
        self._leases[id] = lease = _Lease(id, token, worker, job, self._now, lost)
        self._members[job] += 1
        self._at(now + min(seconds, lasts - 1 if lasts else seconds), self._end, lease)

    def _tidy(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_VACUUM == 0:
            for statement in ("commit", _VACUUM, "begin"):
                self._conn.execute(statement)
        elif self._steps % _STEPS_PER_COMMIT == 0:
            self._conn.execute("commit and chain")


def _ticks(seconds: float) -> int:
    return round(seconds * _MICROSECONDS)
