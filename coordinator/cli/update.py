"""`coordinator update`: by id, by batch or by filter."""

from datetime import datetime
from typing import Annotated, Any, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.cancel_retry import Selection, checked_filters
from coordinator.cli.output import plural, print_json, print_json_array, say
from coordinator.records import CallOutcome


@o.expand_flags
def update(
    ids: o.Ids = None,
    priority: Annotated[
        int | None, o.number_option("--priority", "-p", help="Its new priority. Higher goes first.")
    ] = None,
    time_limit: Annotated[
        float | None, o.duration_option("--time-limit", "--timeout", help="Its new time limit.")
    ] = None,
    delay: Annotated[float | None, o.duration_option(help="Start no sooner than this.")] = None,
    run_at: Annotated[
        str | None, o.text_option(metavar="WHEN", help="Start no sooner than this time, or `now`.")
    ] = None,
    since: Annotated[datetime | None, o.moment_option("Only if enqueued from then on.")] = None,
    until: Annotated[datetime | None, o.moment_option("Only if enqueued before then.")] = None,
    **selection: Unpack[Selection],
) -> None:
    """Change the priority, time limit or start time of what waits, by id, batch or filter.

    The status is 1 if a request that is named by id runs, has ended or does not exist.
    """
    changes: dict[str, Any] = {"priority": priority, "time_limit": time_limit, "delay": delay}
    if run_at is not None and delay is not None:
        raise typer.BadParameter("give --run-at or --delay, not both")
    if run_at is not None:
        is_now = run_at.strip().lower() == "now"  # by the database's clock, which may be behind
        changes |= {"delay": 0} if is_now else {"run_at": o.parse_time(run_at)}
    if all(value is None for value in changes.values()):
        raise typer.BadParameter("give --priority, --time-limit, --run-at or --delay")
    _update(ids, changes, since=since, until=until, **selection)


def _update(
    ids: list[int] | None,
    changes: dict[str, Any],
    batch: str | None,
    everything: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    where = checked_filters(ids, batch, everything, filters)
    if dry_run and ids:
        raise typer.BadParameter("--dry-run goes with --batch or filters")
    with Coordinator() as coordinator:
        if ids:
            raise typer.Exit(0 if _by_id(coordinator, ids, changes, as_json) else 1)
        changed = coordinator.update_where(dry_run=dry_run, batch=batch, **where, **changes)
    if as_json:
        print_json({"changed": changed, "dry_run": dry_run})
    else:
        what = plural(changed, "request" if batch is None else "line")
        print(f"{'Would update' if dry_run else 'Updated'}: {what}.")


def _by_id(
    coordinator: Coordinator, ids: list[int], changes: dict[str, Any], as_json: bool
) -> bool:
    """Whether all were updated."""
    outcomes: dict[int, CallOutcome] = {}
    for request in dict.fromkeys(ids):
        outcomes[request] = outcome = coordinator.update(request, **changes)
        if as_json:
            continue
        if outcome.status == "updated":
            print(f"Request {request} is updated{', and has started' if outcome.started else ''}.")
        else:
            say(f"request {request} {_why_not(outcome)}")
    if as_json:
        print_json_array({"id": request, **outcome} for request, outcome in outcomes.items())
    return all(outcome.status == "updated" for outcome in outcomes.values())


def _why_not(outcome: CallOutcome) -> str:
    return {
        "running": "is running, and only what waits can be updated",
        "ended": f"has already ended as {outcome.state}",
    }.get(outcome.status, "does not exist")
