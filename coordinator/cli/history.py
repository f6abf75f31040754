"""`coordinator history`: the past, one row for each attempt."""

import enum
import itertools
import operator
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.export import write_csv, write_json_lines
from coordinator.cli.output import Row, print_json_array, print_record, print_table, say, shorten
from coordinator.cli.status import TABLE_ROWS, describe_gang, describe_slots, describe_work
from coordinator.db.schema.views import view_columns
from coordinator.logs import printable
from coordinator.money import describe_cost

_COLUMNS = (
    *("id", "attempt:try", "state", "resource", "host", "slots", "tenant", "submitted_by:by"),
    *("finished_at:finished", "waited", "ran", "cost", "gang", "detail", "work"),
)
_TABLE_PAGE = 1000
_ERASED = {"erasure": "; erased", "retention": "; payloads removed"}
_CAUSES = {
    "lease_expired": "lease expired",
    "waiter_lapsed": "its owner stopped waiting",
    "deadline": "queue deadline passed",
    "shutdown": "worker shut down",
    "preempted": "preempted",
}


class Format(enum.StrEnum):
    TABLE = "table"
    JSON = "json"
    JSONL = "jsonl"
    CSV = "csv"


class State(enum.StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"
    SUSPENDED = "suspended"


@o.expand_flags
def history(
    ids: o.Ids = None,
    id_options: Annotated[list[int] | None, typer.Option("--id", hidden=True)] = None,
    state: Annotated[list[State] | None, typer.Option(case_sensitive=False, help=o.ONLY)] = None,
    cause: o.Filter = None,
    batch: o.BatchFilter = None,
    host: o.Filter = None,
    since: Annotated[
        datetime | None, o.moment_option("An age such as 2h, or a time such as 2031-05-17T09:30.")
    ] = None,
    until: Annotated[datetime | None, o.moment_option("Likewise.")] = None,
    final: Annotated[
        bool, typer.Option("--final", help="Leave out attempts that were retried by themselves.")
    ] = False,
    limit: o.Limit = None,
    full: Annotated[
        bool, typer.Option("--full", help="Show every field, with whole errors and results.")
    ] = False,
    as_json: o.Json = False,
    form: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="All but table stream every match."),
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="The same as --format csv.")] = False,
    as_lines: Annotated[bool, typer.Option("--jsonl", help="The same as --format jsonl.")] = False,
    **flags: Unpack[o.FilterFlags],
) -> None:
    """Show ended attempts, the latest last. A job that was retried has a row for each attempt."""
    filters: dict[str, Any] = {
        "id": [*(ids or ()), *(id_options or ())] or None,
        **flags,
        "task": o.task_filter(flags["task"], batch),
        "state": state,
        "cause": cause,
        "host": host,
        "final": final or None,
        "since": since,
        "until": until,
    }
    asked = {Format.JSON: as_json, Format.JSONL: as_lines, Format.CSV: as_csv}
    forms = {each for each, given in asked.items() if given} | ({form} if form else set())
    if len(forms) > 1:
        raise typer.BadParameter(f"choose one of {' and '.join(sorted(forms))}")
    forms.discard(Format.TABLE)
    if limit is None and not forms:
        limit = TABLE_ROWS
    with Coordinator() as coordinator:
        rows: Iterator[Row] = coordinator.history(**filters)
        older = False
        if limit:
            rows, older = _latest(coordinator, filters, limit)
        if forms:
            _export(rows, *forms)
            return
        first = next(rows, None)
        if first is None:
            _explain_emptiness(coordinator, flags["resource"])
            return
        (_print_in_full if full else _print_briefly)(itertools.chain([first], rows))
        if older:
            say(f"these are the latest {limit}; --limit 0 shows all, and --state fewer")


def _latest(
    coordinator: Coordinator, filters: dict[str, Any], limit: int
) -> tuple[Iterator[Row], bool]:
    """Oldest first, and whether there are more. They are read twice so as not to be kept."""
    key = operator.itemgetter("finished_at", "id", "attempt")
    keys = [*map(key, coordinator.history(**filters, newest_first=True, limit=limit + 1))]
    if not (wanted := set(keys[:limit])):
        return iter(()), False
    span = {"since": min(wanted)[0], "until": max(wanted)[0] + timedelta(microseconds=1)}
    rows = coordinator.history(**filters | span)
    return (row for row in rows if key(row) in wanted), len(keys) > limit


def _export(rows: Iterator[Row], form: Format) -> None:
    if form is Format.CSV:
        write_csv(rows, view_columns()["history"])
    else:
        (print_json_array if form is Format.JSON else write_json_lines)(rows)


def _explain_emptiness(coordinator: Coordinator, resources: list[str] | None) -> None:
    # Only now, because a dropped resource still has a history.
    for name in resources or ():
        coordinator.resource(name)
    print("No attempt matches.")


def _print_briefly(rows: Iterator[Row]) -> None:
    briefs = (
        {**row, "work": describe_work(row), "detail": _detail(row), "args": None, "result": None}
        | {"gang": describe_gang(row), "slots": describe_slots(row["slots"])}
        | {"cost": describe_cost(row)}
        for row in rows
    )
    while page := list(itertools.islice(briefs, _TABLE_PAGE)):
        print_table(page, _COLUMNS)


def _detail(row: Row) -> str:
    error = (row["error"] or "").partition("\n")[0]
    detail = _CAUSES.get(row["cause"]) or shorten(error, 60) or row["cause"] or ""
    if detail == row["state"]:
        detail = ""
    if row["state"] == "suspended":
        detail = "to be replayed"
    elif not row["final"]:
        detail += "; retried"
    return (detail + _ERASED.get(row["erased_by"], "")).removeprefix("; ")


def _print_in_full(rows: Iterator[Row]) -> None:
    for row in rows:
        cost = {"cost": describe_cost(row), "currency": None, "estimated": None}
        print_record({**row, **cost, "error": None})
        for line in (row["error"] or "").splitlines():
            print(f"  | {printable(line)}")
        print()
