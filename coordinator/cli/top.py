"""`coordinator top`."""

import contextlib
import os
import re
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Annotated

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from coordinator import Coordinator, work_names
from coordinator.cli import options as o
from coordinator.cli.output import Row, cell, describe_error
from coordinator.cli.queries import call
from coordinator.cli.status import describe_gang, describe_slots, describe_stop
from coordinator.db.operations import Read
from coordinator.durations import duration
from coordinator.errors import DatabaseUnavailable
from coordinator.logs import printable

_NAME_OR_TIME = re.compile(
    r'"(?:[^"\\]|\\.)*"|\b(\d{4}-\d\d-\d\d \d\d:\d\d:[\d.]+[-+]\d\d(?::\d\d)?)'
)
_BAR_WIDTH = 10
_QUEUES_SHOWN = 4
_ROWS_ONCE = 60
_FIXED_LINES = 10  # the summary, and each table's title, heading and gap


def top(
    context: typer.Context,
    resource: o.OptionalResource = None,
    interval: Annotated[float, o.duration_option(help="Between refreshes.")] = 1,
    once: Annotated[
        bool, typer.Option("--once", help="Print one screen and exit, as when piped.")
    ] = False,
) -> None:
    """Watch resources, what runs, and what waits and why. Press q to quit."""
    if interval < 0.1:
        raise typer.BadParameter("it must be at least 0.1s", param_hint="--interval")
    if once:
        o.refuse_flags(context, ["interval"], "with --once")
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 160)
    with Coordinator() as coordinator:
        if resource is not None:
            coordinator.resource(resource)
        if once or not sys.stdout.isatty():
            console.print(_screen(coordinator, resource, _ROWS_ONCE))
            return
        screen = _screen(coordinator, resource, console.height)
        with (
            _keys() as quit_within,
            Live(screen, console=console, screen=True, auto_refresh=False) as live,
        ):
            live.refresh()
            while not quit_within(interval):
                try:
                    screen = _screen(coordinator, resource, console.height)
                    live.update(screen, refresh=True)
                except DatabaseUnavailable as error:
                    problem = Text(printable(describe_error(error)), "bold red")
                    live.update(Group(problem, screen), refresh=True)


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for a key or a time, and says whether to quit."""
    if not sys.stdin.isatty():
        yield threading.Event().wait
        return
    keyboard = sys.stdin.fileno()
    settings = termios.tcgetattr(keyboard)
    tty.setcbreak(keyboard)
    try:
        yield (
            lambda seconds: (
                bool(select.select([keyboard], [], [], seconds)[0])
                and os.read(keyboard, 1) in (b"q", b"Q", b"\x04", b"")
            )
        )
    finally:
        termios.tcsetattr(keyboard, termios.TCSADRAIN, settings)


def _screen(coordinator: Coordinator, only: str | None, height: int) -> RenderableType:
    vitals = {row["resource"]: row for row in call(coordinator, "vitals")}
    resources = [
        {**row, **vitals[row.name]}
        for row in coordinator.resources()
        if row.name in vitals and only in (None, row.name)
    ]
    if not resources:
        return Text("No resources yet. Try: coordinator run gpu --capacity 2 -- sleep 30")
    resources.sort(key=lambda row: (not (row["busy"] or row["queued"]), row["name"]))
    now = datetime.now().astimezone()
    room = max(height - _FIXED_LINES, 3)
    shown = resources[: max(room // 3, 1)]
    room -= len(shown)

    columns = (
        *("id", "resource", "tenant", "host", "slots", "admitted_at", "time_limit"),
        *(
            "preemptible",
            "stop_reason",
            "stopped_for",
            "hosts",
            "gang",
            "rank",
            *work_names.COLUMNS,
        ),
    )
    oldest = Read("leases", [("resource", "=", only)], ["admitted_at"], room // 2, 0, columns)
    running = coordinator._core.run(oldest)
    room -= len(running)
    queues = sorted(resources, key=lambda row: -row["oldest_wait"])
    queues = [row for row in queues if row["queued"]][: min(_QUEUES_SHOWN, room)]
    waiting = [
        {**row, **row["details"], "resource": queue["name"]}
        for queue in queues
        for row in call(
            coordinator,
            "queue_head",
            resource=queue["name"],
            max_rows=min(room // len(queues), 100),
        )
    ]

    total = {key: sum(row[key] for row in resources) for key in ("busy", "queued", "delayed")}
    summary = "{busy:,} slots busy, {queued:,} waiting, {delayed:,} delayed".format(**total)
    return Group(
        Text.assemble((f"{now:%H:%M:%S}  ", "dim"), (summary, "bold")),
        _table(
            f"Resources ({len(shown)} of {len(resources):,})",
            "resource state slots >waiting >longest >wait_p95 >run_p50 >workers >failed",
            [_resource_cells(row) for row in shown],
        ),
        _table(
            "Running, longest first",
            ">id resource work tenant host slots >for >limit note",
            [
                [
                    *(row["id"], row["resource"], _describe(row), row["tenant"]),
                    *(row["host"], describe_slots(row["slots"])),
                    *(max(now - row["admitted_at"], timedelta()), row["time_limit"]),
                    describe_stop(row) or describe_gang(row) or row["preemptible"] * "preemptible",
                ]
                for row in running
            ],
        ),
        _table(
            "Waiting",
            ">id resource work tenant >waited why",
            [
                [
                    *(row["id"], row["resource"], _describe(row), row["tenant"]),
                    *(duration(row["waited"]), _with_local_times(row["reason"])),
                ]
                for row in waiting
            ],
        ),
    )


def _describe(request: Row) -> str:
    return ", ".join([work_names.work_name(request), *work_names.work_notes(request)])


def _with_local_times(reason: str | None) -> str:
    def local(found: re.Match[str]) -> str:
        return f"{datetime.fromisoformat(found[1]).astimezone():%F %T}" if found[1] else found[0]

    return _NAME_OR_TIME.sub(local, reason or "")


def _resource_cells(row: Row) -> list[object]:
    slots = Text(f"{row['busy']:,}")
    if row["capacity"]:
        full = min(-(-_BAR_WIDTH * row["busy"] // row["capacity"]), _BAR_WIDTH)
        bar = (("|" * full, "cyan"), ("." * (_BAR_WIDTH - full), "dim"))
        slots = Text.assemble(*bar, f" {row['busy']:,}/{row['capacity']:,}")
    times = (row["oldest_wait"] if row["queued"] else None, row["wait_p95"], row["run_p50"])
    return [
        row["name"],
        Text(row["state"], "" if row["state"] == "available" else "yellow"),
        slots,
        Text(f"{row['queued']:,}", "yellow" if row["unserved"] else ""),
        *(None if seconds is None else duration(seconds) for seconds in times),
        row["workers"],
        f"{row['failed']:,}",
    ]


def _table(title: str, headings: str, rows: Sequence[Sequence[object]]) -> RenderableType:
    """A heading that starts with > is over numbers. Cells are Text, which is never markup."""
    if not rows:
        return Text.assemble("\n", (title, "bold"), ": nothing")
    table = Table(
        *(
            Column(
                heading.lstrip(">").replace("_", " ").upper(),
                justify="right" if heading[0] == ">" else "left",
                no_wrap=heading != "why",  # so it is the reason that gives way
                max_width={"why": None, "work": 40}.get(heading, 24),
            )
            for heading in headings.split()
        ),
        box=None,
        header_style="dim",
        padding=(0, 1, 0, 0),
        pad_edge=False,
    )
    for row in rows:
        table.add_row(
            *(each if isinstance(each, Text) else Text(cell(each), no_wrap=True) for each in row)
        )
    return Group(Text.assemble("\n", (title, "bold")), table)
