"""`coordinator erase`."""

import sys
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import plural, print_json, say
from coordinator.logs import printable
from coordinator.records import Erasure

_COUNTS = ("requests", "cancelled", "schedules", "running")


def erase(
    ids: o.Ids = None,
    tenant: Annotated[list[str] | None, o.text_option(help="All that is this tenant's.")] = None,
    batch: Annotated[list[str] | None, o.text_option(help="All lines of this batch.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count what would go.")] = False,
    wait: Annotated[
        float, o.duration_option(help="How long to wait for running jobs to stop.")
    ] = 30,
    as_json: o.Json = False,
) -> None:
    """Remove the payloads and text of a tenant, of a batch, or of jobs and their descendants.

    What waits or runs is cancelled first. Counts, times and costs stay. It cannot be undone, and
    can be stopped and run again. Status 1 also means that some jobs have yet to stop: they are
    erased when they have.
    """
    scopes: list[dict[str, Any]] = [{"ids": ids}] if ids else []
    scopes += [{"tenant": name} for name in tenant or ()] + [{"batch": n} for n in batch or ()]
    if len(scopes) != 1:
        raise typer.BadParameter("give either ids, or one --tenant NAME, or one --batch NAME")
    [scope] = scopes
    asks = not (yes or dry_run)
    if asks and not sys.stdin.isatty():
        raise typer.BadParameter("there is no terminal to ask on: give --yes, or --dry-run")
    with Coordinator() as coordinator:
        if asks:
            print(_preview(scope, _run(coordinator, scope, True, wait)), file=sys.stderr)
            typer.confirm("This cannot be undone. Erase?", abort=True, err=True)
        erasure = _run(coordinator, scope, dry_run, wait)
    if as_json:
        print_json({name: erasure[name] for name in _COUNTS} | {"dry_run": dry_run})
    else:
        print(_preview(scope, erasure) if dry_run else f"Erased {_amount(scope, erasure)}.")
    if running := erasure.running:
        listed = ", ".join(map(str, running[:10])) + (", …" if len(running) > 10 else "")
        say(f"told to stop, but still running: {listed}. Maintenance erases each when it has ended")
        raise typer.Exit(1)


def _run(coordinator: Coordinator, scope: dict[str, Any], dry_run: bool, wait: float) -> Erasure:
    def show(erasure: Erasure) -> None:
        stopping = f"; {len(erasure.running):,} yet to stop" if erasure.running else ""
        line = f"{'Found' if dry_run else 'Erased'} {erasure.requests:,}{stopping}"
        print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        return coordinator.erase(**scope, dry_run=dry_run, wait=wait)
    try:
        return coordinator.erase(**scope, dry_run=dry_run, wait=wait, progress=show)
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _preview(scope: dict[str, Any], erasure: Erasure) -> str:
    text = f"Would erase {_amount(scope, erasure)}."
    if erasure.cancelled:
        text += f" It would first cancel the {erasure.cancelled:,} still waiting or running."
    return text


def _amount(scope: dict[str, Any], erasure: Erasure) -> str:
    [(kind, name)] = scope.items()
    text = plural(erasure.requests, "request")
    if erasure.schedules:
        text += f" and {plural(erasure.schedules, 'schedule')}"
    return text if kind == "ids" else f"{text} of {kind} {printable(name)}"
