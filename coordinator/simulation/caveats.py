"""What a replay cannot know, or had to assume."""

from collections import Counter
from typing import NamedTuple

from coordinator.simulation.changes import Point, Variant, label_of
from coordinator.simulation.crews import Guess
from coordinator.simulation.demand import Attempt, Demand
from coordinator.simulation.figures import Figures, peak, slots_of_hosts

MISFIT = (
    "Under its own settings the replay misses the past's waits by over 10%, so something else held"
    " work back. Compare the replays with each other, and not with the past."
)
_FEW_WORKERS = (
    "Jobs waited for workers, so each is there only while it was, and runs no more at once than it"
    " did. To see what more workers would do, set concurrency=unlimited."
)


class Outcome(NamedTuple):
    variant: Variant
    attempts: list[Attempt]
    refusals: Counter[str]
    figures: Figures


def of_demand(demand: Demand) -> list[str]:
    said = []
    settings = demand.periods[-1].settings
    if settings["budgets"]:
        said.append("Budgets start unspent, and are charged only by these requests.")
    if any(each.get("adaptive") for each in settings["resources"].values()):
        said.append("An adaptive rate stays where it starts, since no provider answers.")
    if any(request.task is None for request in demand.requests):
        said.append(
            "Tickets arrive as they did, even from a client that asks again once it is done."
        )
    return [
        *said,
        "Each job runs as long as it did, on whatever host and beside whatever else.",
        "Demand that was never submitted, or was refused, is unknown. Shorter waits attract more.",
    ]


def of_workers(demand: Demand, guess: Guess, outcomes: list[Outcome]) -> list[str]:
    outcomes = [outcome for outcome in outcomes if outcome.variant.concurrency is None]
    if not outcomes or not demand.shifts:
        return []
    if guess == "limited":
        return [_FEW_WORKERS]
    said = []
    if guess == "present":
        said.append(
            "Jobs waited for workers, so each is there only from its first job to its last."
        )
    most, *needed = (
        peak((each.started, each.ended, 1) for each in attempts if each.request.task)
        for attempts in (demand.attempts, *(outcome.attempts for outcome in outcomes))
    )
    if max(needed) > most:
        said.append(
            f"Workers are taken to run up to {max(needed):,} jobs at once; they were seen to run"
            f" {most:,}. If they cannot, set concurrency."
        )
    return said


def of_outcome(demand: Demand, point: Point, outcome: Outcome, own: Outcome | None) -> list[str]:
    variant, figures = outcome.variant, outcome.figures
    settings = variant.periods[-1].settings["resources"][demand.resource]
    asked = {str(key) for key in point}
    said = [f"{count:,} refused: {reason}." for reason, count in outcome.refusals.most_common(3)]
    if (others := len(outcome.refusals) - 3) > 0:
        said.append(f"More were refused, for {others:,} other reasons.")
    if figures["never_started"] > (own.figures["never_started"] if own else 0):
        said.append(f"{figures['never_started']:,} never start.")

    capacity, of_hosts = settings.get("capacity"), slots_of_hosts(settings, variant.hosts)
    if capacity is not None and of_hosts is not None:
        if "capacity" in asked and int(capacity) > of_hosts:
            said.append(f"The hosts have only {of_hosts:,} slots: set hosts or per_host too.")
        elif asked & {"hosts", "per_host"} and int(capacity) < of_hosts:
            said.append(f"The capacity is still {capacity}, of the hosts' {of_hosts:,} slots.")
    has_limits = (
        demand.limits
        or settings.keys() & {"default_time_limit", "max_time_limit"}
        or any(request.options.keys() & {"timeout", "time_limit"} for request in variant.requests)
    )
    if "backfill" in asked and settings.get("backfill") and not has_limits:
        said.append("Nothing has a time limit, so nothing is backfilled: try time_limit=3x.")
    if label := label_of(point):
        said = [f"With {label}: {text[0].lower()}{text[1:]}" for text in said]

    tags = settings.get("hosts", {}).get(next(iter(demand.hosts), None), {}).get("tags")
    if tags and len(variant.hosts) > len(demand.hosts):
        said.append(f"Added hosts have the tags of {demand.hosts[0]}, unless you set theirs.")
    if victims := [each.request for each in outcome.attempts if each.lost == "preempted"]:
        when = "as soon as victims did" if any(each.stops_in for each in victims) else "at once"
        said.append(f"A preempted job stops {when}, whatever its stop_grace, and starts over.")
    return said
