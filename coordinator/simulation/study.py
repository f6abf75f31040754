"""A whole study: read the demand, replay it as it was, and replay it as it might have been."""

import os
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from coordinator.client.core import Core
from coordinator.client.reports import moment
from coordinator.errors import InvalidArgument, UnknownResource
from coordinator.simulation import caveats, crews
from coordinator.simulation.caveats import Outcome
from coordinator.simulation.changes import Point, Variant, is_by_host, points_of, variants_of
from coordinator.simulation.demand import Demand
from coordinator.simulation.figures import Figures, measure
from coordinator.simulation.halves import can_halve, in_halves
from coordinator.simulation.history import present_settings, read_history
from coordinator.simulation.replay import Meet, Replay, Replayed, Scenario
from coordinator.simulation.scratch import Scratch, scratch_server
from coordinator.simulation.settings import declare
from coordinator.simulation.trace import read_trace

Progress = Callable[[str, int, int | None], None]
"""What is being done, how much of it is done, and how much there is."""

_COMPARED = ("mean_wait", "p95_wait")
_GOOD_FIT = 0.05
_HAND_OVER = 0.02  # seconds that a real start takes, and a replayed one does not
_MOST_AT_ONCE = 8


class Stopped(Exception):
    """Nobody waits for the study any more."""


def study(
    core: Core,
    resource: str,
    stop: threading.Event,
    *,
    since: datetime | timedelta | None = None,
    until: datetime | timedelta | None = None,
    trace: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    def report(what: str, done: int, total: int | None = None) -> None:
        if stop.is_set():
            raise Stopped
        if progress:
            progress(what, done, total)

    points = points_of(settings or {})
    if trace is not None:
        declared, hosts = present_settings(core, resource)
        limits = {"capacity", "per_host", "rate", "tenant_limit", "tenant_rate", "budget"}
        if declared is None and not any(str(key) in limits for point in points for key in point):
            raise UnknownResource(
                f"unknown resource {resource!r}: to make one up, set its capacity or per_host"
            )
        demand = read_trace(Path(trace), columns or {}, resource, since, until, declared, hosts)
        # With no past to compare with, today's settings stand in for it.
        usable = declared is not None and (hosts or not is_by_host(demand.periods))
        replays_own = not points or (usable and not demand.attempts)
    elif columns:
        raise InvalidArgument("columns are those of a trace, and none is given")
    elif (first := moment(since)) is None:
        raise InvalidArgument("say what to replay: history since a time, or a trace")
    else:
        first, last = first.astimezone(), moment(until)
        demand = read_history(core, resource, first, last, lambda n: report("Reading history", n))
        replays_own = True

    was = None
    if demand.attempts:
        known = demand.periods if trace is None else []
        was = measure(resource, demand.requests, demand.attempts, known, demand.hosts)
    variants = variants_of(demand, points)
    own = variants_of(demand, [{}]) if replays_own else []
    with scratch_server() as scratch:
        replays = _Replays(scratch, demand, stop, report)
        replays.check(variants)
        guess: crews.Guess = "ample"
        outcomes = replays.run("Replaying", [(each, guess) for each in own + variants])
        if was and trace is None and demand.shifts:
            guess, outcomes = _with_fitting_workers(replays, demand, was, outcomes)

    baseline, curve = outcomes[0] if own else None, outcomes[len(own) :]
    said = demand.caveats + caveats.of_workers(demand, guess, outcomes)
    if was and baseline and trace is None and _misfit(demand, was, baseline) > 2 * _GOOD_FIT:
        said.insert(0, caveats.MISFIT)
    for point, outcome in zip(points, curve, strict=True):
        said += caveats.of_outcome(demand, point, outcome, baseline)
    if baseline and not curve:
        said += caveats.of_outcome(demand, {}, baseline, None)
    only = outcomes[-1].figures if len(curve) <= 1 else {}
    return {
        "resource": resource,
        "since": datetime.fromtimestamp(demand.start, UTC),
        "until": datetime.fromtimestamp(max(each.came for each in demand.requests), UTC),
        "requests": sum(each.counted and each.slots_of(resource) > 0 for each in demand.requests),
        **only,
        "was": was,
        "replayed": baseline and baseline.figures,
        "curve": [_as_point(*each) for each in zip(points, curve, strict=True)],
        "caveats": list(dict.fromkeys([*said, *caveats.of_demand(demand)])),
    }


def _as_point(point: Point, outcome: Outcome) -> Figures:
    return {"settings": {str(key): value for key, value in point.items()}, **outcome.figures}


def _misfit(demand: Demand, was: Figures, outcome: Outcome) -> float:
    """By what part of itself the mean or the 95th percentile of the past's waits is missed."""
    run = statistics.median(each.ended - each.started for each in demand.attempts)
    slack = max(_HAND_OVER, run / 100)
    pairs = [(was[key] or 0, outcome.figures[key] or 0) for key in _COMPARED]
    return float(max((abs(real - replayed) - slack) / max(real, slack) for real, replayed in pairs))


def _with_fitting_workers(
    replays: "_Replays", demand: Demand, was: Figures, outcomes: list[Outcome]
) -> tuple[crews.Guess, list[Outcome]]:
    """If slots alone do not explain the past's waits, workers may."""
    own, *others = outcomes
    guess: crews.Guess = "ample"
    shorter = any((own.figures[key] or 0) < (was[key] or 0) for key in _COMPARED)
    if shorter and _misfit(demand, was, own) > _GOOD_FIT:
        guesses: list[crews.Guess] = ["present"]
        if crews.runs_more_at_once(own.attempts, demand.attempts):  # or a better fit would be luck
            guesses.append("limited")
        tried = replays.run("Fitting workers", [(own.variant, each) for each in guesses])
        for each, outcome in zip(guesses, tried, strict=True):
            # Each assumes more than the last, so it must explain clearly more.
            misfit = _misfit(demand, was, own)
            if misfit > _GOOD_FIT and _misfit(demand, was, outcome) < misfit / 2:
                guess, own = each, outcome
    if guess != "ample":
        others = replays.run("Replaying again", [(each.variant, guess) for each in others])
    return guess, [own, *others]


class _Replays:
    def __init__(
        self, scratch: Scratch, demand: Demand, stop: threading.Event, report: Progress
    ) -> None:
        self._scratch = scratch
        self._demand = demand
        self._stop = stop
        self._report = report

    def check(self, variants: list[Variant]) -> None:
        """So that a bad value is refused before the first replay, and not after it."""
        with self._scratch.database() as conn:
            for variant in variants:
                with conn.transaction(force_rollback=True):
                    declare(conn, variant.periods[-1])

    def run(self, what: str, runs: list[tuple[Variant, crews.Guess]]) -> list[Outcome]:
        done, total = 0, 2 * sum(len(variant.requests) for variant, _ in runs)
        lock = threading.Lock()

        def count(more: int) -> None:
            nonlocal done
            with lock:
                done += more
                self._report(what, min(done, total - 1), total)

        cores = min(os.cpu_count() or 1, _MOST_AT_ONCE)
        has_spare = cores >= 2 * len(runs)
        with ThreadPoolExecutor(cores) as pool:
            futures = [pool.submit(self._replay, *each, has_spare, count) for each in runs]
            try:
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
                raise
        self._report(what, total, total)
        return [future.result() for future in futures]

    def _replay(
        self, variant: Variant, guess: crews.Guess, has_spare: bool, count: Callable[[int], None]
    ) -> Outcome:
        def replay(scenario: Scenario, meet: Meet | None = None) -> Replayed:
            with self._scratch.database() as conn:
                return Replay(conn, scenario, count, meet).run()

        demand = self._demand
        requests, periods, hosts, concurrency = variant
        workers = crews.hire(demand, guess, hosts if is_by_host(periods) else [], concurrency)
        scenario = Scenario(demand.resource, requests, periods, workers, demand.limits)
        halves = has_spare and can_halve(scenario)
        attempts, refusals = in_halves(scenario, replay) if halves else replay(scenario)
        figures = measure(demand.resource, requests, attempts, periods, hosts)
        return Outcome(variant, attempts, Counter(refusals), figures)
