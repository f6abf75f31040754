"""One replay: plays the clients and the workers, and leaves every decision to the SQL."""

import heapq
import itertools
import json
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
_STEPS_PER_COMMIT = 32
_STEPS_PER_VACUUM = 1024
# With nothing left to come or to end, alarms are heeded while they still get something started.
_MOST_IDLE_ALARMS = 1000
_LONGEST_SILENCE = 400 * 86400 * _MICROSECONDS


class Scenario(NamedTuple):
    resource: str
    requests: list[Request]
    periods: list[Period]
    crews: list[Crew]
    limits: dict[tuple[str, str], dict[str, Any]]


class Replayed(NamedTuple):
    attempts: list[Attempt]
    """In the order of their ends."""
    refusals: list[str]


Meet = Callable[[float, int | None, Replayed], bool]
"""Asked before each arrival whether to stop. Gets a hash of what runs; None if any waits."""


@dataclass(slots=True)
class _Worker:
    name: str
    host: str | None
    places: int = 0
    running: int = 0
    seen: int = 0

    @property
    def has_room(self) -> bool:
        return self.running < self.places or self.places == AMPLE


@dataclass(slots=True)
class _Lease:
    id: int
    token: int
    worker: _Worker | None
    job: int
    """Its own id, or that of the gang which it is a member of."""
    ends_at: float
    cause: str | None
    hash: int


class Replay:
    def __init__(
        self,
        conn: Connection,
        scenario: Scenario,
        report: Callable[[int], None],
        meet: Meet | None = None,
    ) -> None:
        self._conn = conn
        self._cursor = conn.cursor()
        self._scenario = scenario
        self._report = report
        self._meet = meet
        self._now = _ticks(scenario.periods[0].start)
        self._alarm: int | None = None
        self._any_waits = False
        self._hash = 0
        self._events: list[tuple[int, int, Callable[..., None], Any]] = []
        self._order = itertools.count()
        self._workers: dict[str, _Worker] = {}
        self._able: dict[str, list[_Worker]] = defaultdict(list)
        self._tasks: dict[tuple[str, str], str] = {}
        self._requests: dict[int, Request] = {}
        self._ids: dict[Request, int] = {}
        self._done: Counter[int] = Counter()
        self._leases: dict[int, _Lease] = {}
        self._members: Counter[int] = Counter()
        self._latest: dict[int, Attempt] = {}
        self._replayed = Replayed([], [])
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
            if self._events and (self._alarm is None or self._events[0][0] <= self._alarm):
                at, _, happen, subject = heapq.heappop(self._events)
                self._now = max(self._now, at)
                happen(subject)
            else:
                self._now = max(self._now, self._alarm or 0)
                self._step({})
            idle_alarms = 0 if self._events else idle_alarms + 1
        self._conn.execute("commit")
        return self._replayed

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
        want = max(worker.places - worker.running, AMPLE // 2 if worker.places == AMPLE else 0)
        return {"worker": worker.name, "finished": finished, "want": want, "seen": worker.seen}

    def _arrive(self, requests: list[Request]) -> None:
        state = None if self._any_waits else self._hash
        if self._meet and self._meet(requests[0].came, state, self._replayed):
            self._events, self._alarm = [], None
            return
        # One that depends on another of these needs its id.
        for _, group in itertools.groupby(requests, lambda r: (r.resource, r if r.after else None)):
            self._enqueue(list(group))
        self._report(len(requests))

    def _enqueue(self, requests: list[Request]) -> None:
        arrivals, first = [self._as_arrival(request) for request in requests], requests[0]
        # As an enqueue does, this wakes one idle worker, whose turn grants to all. Which one is
        # luck: that of the past if it is known, and else the same in every replay.
        idle = [w for w in self._able.get(arrivals[0]["task"], ()) if w.has_room]
        idle = [worker for worker in idle if worker.host == first.ran_on] or idle
        luck = hash((first.came, first.work[0].seconds)) >> 16
        woken = idle[luck % len(idle)] if idle else None
        call = {"turn": first.resource, "woken": woken and woken.name}  # its offer stands
        if woken and woken.running >= AMPLE // 2:
            call = self._exchange(woken)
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
        self._hash ^= lease.hash
        works, number = self._requests[lease.job].work, self._done[lease.job]
        work, preempted = works[number], lease.cause == "preempted"
        ending: dict[str, Any] = {"id": lease.id, "token": lease.token}
        if preempted:
            ending["state"] = "interrupted"
        elif number + 1 < len(works) and (lease.cause is None or work.timed_out):
            ending["state"] = "suspended" if work.suspends else "failed"
            ending |= {"retry": True, "spend": False, "delay": work.pause}
        if work.usage and not preempted and lease.id == lease.job:
            ending["usage"] = work.usage

        self._members[lease.job] -= 1
        if not self._members[lease.job]:
            self._done[lease.job] += not preempted
            ended = self._latest[lease.job]._replace(ended=self._now / _MICROSECONDS)
            self._replayed.attempts.append(ended._replace(lost=lease.cause))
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
        [[(ids, grants, stopped, self._any_waits, alarm)]] = self._cursor.fetchall()
        self._alarm = alarm if self._any_waits else None
        for request, id in zip(arrivals or (), ids, strict=True):
            self._accept(request, id)
        for grant in grants or ():
            self._start(*grant)
        for id in stopped or ():
            self._preempt(self._leases.get(id))
        self._tidy()

    def _preempt(self, lease: _Lease | None) -> None:
        """Unless it ends first. So do a gang's members, when they are told that another has."""
        if lease is None or lease.cause == "preempted":
            return
        stops_at = self._now / _MICROSECONDS + self._requests[lease.job].stops_in
        if stops_at < lease.ends_at:
            lease.cause = "preempted"
            self._at(stops_at, self._end, lease)

    def _accept(self, request: Request, id: int | str) -> None:
        if isinstance(id, str):
            self._replayed.refusals.append(id)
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
            self._report(id not in self._latest)
            slots = request.slots_of(self._scenario.resource)
            self._latest[id] = Attempt(request, now - waited, now, now, slots)
        if weight == 0:  # a gang's job, which ends with its members
            return
        worker = self._workers[owner] if owner and delivery else None
        if worker is not None:
            worker.running += 1
            worker.seen = max(worker.seen, delivery or 0)
        work = request.work[self._done[job]]
        # It did run this long under the limit that it had, and so only another cuts it short.
        seconds = min(work.seconds, limit) if limit and limit != request.had_limit else work.seconds
        cause = "timeout" if work.timed_out or seconds < work.seconds else None
        ends_at = now + min(seconds, lasts - 1 if lasts else seconds)
        state = hash((request, owner, self._done[job], round(now, 3), round(waited, 3)))
        self._leases[id] = lease = _Lease(id, token, worker, job, ends_at, cause, state)
        self._hash ^= state
        self._members[job] += 1
        self._at(ends_at, self._end, lease)

    def _tidy(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_VACUUM == 0:
            [(tables,)] = self._conn.execute(
                "select string_agg(name::text, ',') from _replay_table"
            )
            for statement in ("commit", f"vacuum (truncate off) {tables}", "begin"):
                self._conn.execute(statement)
        elif self._steps % _STEPS_PER_COMMIT == 0:
            self._conn.execute("commit and chain")


def _ticks(seconds: float) -> int:
    return round(seconds * _MICROSECONDS)
