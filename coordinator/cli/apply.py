"""`coordinator apply`."""

import sys
from datetime import date, time
from pathlib import Path
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import Row, plural, print_json_array, to_json
from coordinator.errors import TooLarge
from coordinator.logs import printable
from coordinator.tomlfile import read_toml


def apply(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="Or - for standard input.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="Show the difference, and change nothing.")
    ] = False,
    as_json: o.Json = False,
) -> None:
    """Make resources, limits, budgets, runtimes, prices and schedules as a file says: all, or none.

    What the file does not name is left alone. In what it names, settings that it leaves out go
    back to their defaults. What an operator has paused, drained, suspended or taken out stays so.
    """
    settings = _read(file)
    with Coordinator() as coordinator:
        changes = coordinator.apply(settings, dry_run=dry_run)
    if as_json:
        print_json_array(changes)
        return
    for change in changes:
        print(printable(_describe(change)))
    outcome = "would be made" if dry_run else "made"
    count = sum("kept" not in change["details"] for change in changes)
    print(f"{plural(count, 'change')} {outcome}." if count else "Nothing to change.")


def _read(file: Path) -> dict[str, Any]:
    with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
        tables = read_toml(stream, file)
    try:
        settings: dict[str, Any] = _with_times_as_text(tables)
    except RecursionError:
        raise TooLarge(f"{file} is nested too deeply") from None
    return settings


def _with_times_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_times_as_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_times_as_text(each) for each in value]
    return value.isoformat() if isinstance(value, date | time) else value


def _describe(change: Row) -> str:
    thing = " ".join(filter(None, [change["kind"], change["name"], change["part"]]))
    if reason := change["details"].get("kept"):
        return f"! {thing}: {change['setting']} stays {to_json(change['old'])}, since {reason}"
    old, new = (to_json(change[side], ensure_ascii=False) for side in ("old", "new"))
    if change["old"] is None:
        return f"+ {thing}: {change['setting']} = {new}"
    if change["new"] is None:
        return f"- {thing}: {change['setting']} = {old}"
    return f"~ {thing}: {change['setting']} = {old} -> {new}"
