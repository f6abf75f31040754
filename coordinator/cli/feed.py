"""`coordinator feed`: history from a cursor, as JSON Lines."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from coordinator import Coordinator, FeedPage
from coordinator.cli import options as o
from coordinator.cli.cursor_file import CursorFile, cursor_file_at, write_to_disk
from coordinator.cli.output import say, to_json
from coordinator.cli.signals import handling_signals


def feed(
    cursor_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Go on from it, and keep it current."),
    ] = None,
    cursor: Annotated[str | None, o.text_option(metavar="TEXT", help="Start after this.")] = None,
    since: Annotated[
        datetime | None,
        o.moment_option("Where to start while there is no cursor yet. Default: the oldest."),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Add to this. Not even a crash repeats a line."
        ),
    ] = None,
    resource: o.ResourceFilter = None,
    tenant: o.Filter = None,
    task: o.Filter = None,
) -> None:
    """Print ended attempts as JSON Lines, from where the last run stopped."""
    if cursor is not None and (cursor_file or since):
        raise typer.BadParameter("give it without --cursor-file and --since", param_hint="--cursor")
    if output and (not cursor_file or output.resolve() == cursor_file.resolve()):
        raise typer.BadParameter("it needs a --cursor-file of its own", param_hint="--output")
    filters: dict[str, Any] = {"resource": resource, "tenant": tenant, "task": task}
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(output.open("ab")) if output else None
        saved = stack.enter_context(cursor_file_at(cursor_file, file)) if cursor_file else None
        coordinator = stack.enter_context(Coordinator())
        if saved:
            cursor = saved.cursor
        start = since if cursor is None else None
        pages = coordinator.feed(cursor, since=start, follow=follow, **filters)
        cursor = _copy(pages, file or sys.stdout.buffer, saved) or cursor
        if not saved:
            say(f"to go on from here: --cursor {cursor}")


def _copy(pages: Iterator[FeedPage], file: BinaryIO, saved: CursorFile | None) -> str | None:
    cursor = None
    for page in pages:
        cursor = page.cursor
        with _stopping_afterwards():
            if saved and page.attempts:
                saved.begin_page()
            write_to_disk(file, "".join(to_json(row) + "\n" for row in page.attempts).encode())
            if saved:
                saved.save(cursor)
    return cursor


@contextlib.contextmanager
def _stopping_afterwards() -> Iterator[None]:
    """A page and its cursor are written together. A second signal does not wait for that."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received:
            raise SystemExit(128 + number)
        received.append(number)

    with handling_signals((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), note):
        yield
    if received:
        signal.raise_signal(received[0])
