"""`coordinator cancel` and `retry`: by id, by batch or by filter."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import plural, print_json, print_json_array, say
from coordinator.cli.queries import change_batch
from coordinator.records import CallOutcome

Action = Literal["cancel", "retry"]


class Selection(o.FilterFlags):
    batch: Annotated[str | None, o.text_option(help="All such lines of this batch.")]
    metadata: Annotated[Any, o.metadata_option("Only if its metadata has this.")]
    everything: Annotated[bool, typer.Option("--all", help="Every one, with no filter.")]
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count what the filter matches.")]
    as_json: o.Json


_DONE = {
    "cancel": {"cancelled": "is cancelled", "running": "was told to stop"},
    "retry": {"queued": "is queued again"},
}
_VERBS = {"cancel": "Cancelled", "retry": "Queued again"}


@o.expand_flags
def cancel(
    ids: o.Ids = None,
    state: Annotated[
        list[str] | None, o.text_option(metavar="waiting|running", help="Default: both.")
    ] = None,
    since: Annotated[datetime | None, o.moment_option("Only if enqueued from then on.")] = None,
    until: Annotated[datetime | None, o.moment_option("Only if enqueued before then.")] = None,
    **selection: Unpack[Selection],
) -> None:
    """Cancel requests and their descendants, by id, batch or filter.

    One that runs is told to stop, and keeps its slot until it has.
    """
    _change("cancel", ids, state=state, since=since, until=until, **selection)


@o.expand_flags
def retry(
    ids: o.Ids = None,
    state: Annotated[
        list[str] | None,
        o.text_option(metavar="STATE", help="Default: failed and interrupted, and not cancelled."),
    ] = None,
    cause: o.Filter = None,
    since: Annotated[datetime | None, o.moment_option("Only if it ended from then on.")] = None,
    until: Annotated[datetime | None, o.moment_option("Only if it ended before then.")] = None,
    **selection: Unpack[Selection],
) -> None:
    """Run failed, interrupted or cancelled jobs again, by id, batch or filter. Ids stay."""
    _change("retry", ids, state=state, cause=cause, since=since, until=until, **selection)


def checked_filters(
    ids: list[int] | None, batch: str | None, everything: bool, filters: dict[str, Any]
) -> dict[str, Any]:
    """The filters that were given, which are none if ids or a batch were."""
    if filters["metadata"] == {}:
        raise typer.BadParameter("it is empty", param_hint="--metadata")
    if everything and any(filters[name] for name in filters.keys() - {"state"}):
        raise typer.BadParameter("give --all or filters such as --task, not both")
    where = {name: value for name, value in (filters | {"all": everything}).items() if value}
    if bool(ids) + (batch is not None) + bool(where) != 1:
        raise typer.BadParameter("give either ids, or --batch NAME, or filters such as --task")
    return where


def _change(
    action: Action,
    ids: list[int] | None,
    batch: str | None,
    everything: bool,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    where = checked_filters(ids, batch, everything, filters)
    if dry_run and not where:
        raise typer.BadParameter("--dry-run goes with filters")
    with Coordinator() as coordinator:
        if ids:
            _by_id(coordinator, action, ids, as_json)
        elif batch is not None:
            _by_batch(coordinator, action, batch, as_json)
        else:
            _by_filter(coordinator, action, where, dry_run, as_json)


def _by_id(coordinator: Coordinator, action: Action, ids: list[int], as_json: bool) -> None:
    done, why_not = _DONE[action], _why_not_cancelled if action == "cancel" else _why_not_retried
    outcomes: dict[int, CallOutcome] = {}
    for request in dict.fromkeys(ids):
        outcomes[request] = outcome = getattr(coordinator, action)(request)
        if as_json:
            continue
        if outcome.status not in done:
            say(f"request {request} {why_not(outcome)}")
        elif action == "cancel" and outcome.get("state"):
            print(f"Request {request} had ended. Its descendants are cancelled.")
        else:
            print(f"Request {request} {done[outcome.status]}.")
    if as_json:
        print_json_array({"id": request, **outcome} for request, outcome in outcomes.items())
    raise typer.Exit(0 if all(outcome.status in done for outcome in outcomes.values()) else 1)


def _by_batch(coordinator: Coordinator, action: Action, batch: str, as_json: bool) -> None:
    changed = change_batch(coordinator, batch, action)
    if as_json:
        print_json({"batch": batch, "changed": changed})
    else:
        print(f"{_VERBS[action]}: {plural(changed, 'line')} of batch {batch}.")


def _by_filter(
    coordinator: Coordinator, action: Action, where: Mapping[str, Any], dry_run: bool, as_json: bool
) -> None:
    change = coordinator.cancel_where if action == "cancel" else coordinator.retry_where
    changed = change(dry_run=dry_run, **where)
    if as_json:
        print_json({"changed": changed, "dry_run": dry_run})
    else:
        verb = f"Would {action}" if dry_run else _VERBS[action]
        print(f"{verb}: {plural(changed, 'request')}.")


def _why_not_cancelled(outcome: CallOutcome) -> str:
    return f"has already ended as {outcome.state}" if outcome.state else "does not exist"


def _why_not_retried(outcome: CallOutcome) -> str:
    return {
        "not_ended": "has not ended",
        "not_found": "does not exist",
        "not_retryable": "is not a failed, interrupted or cancelled job",
    }.get(outcome.status, outcome.status)
