"""`coordinator batch`: create or reopen a batch, then follow it to its end."""

import os
import re
import secrets
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, Unpack

import psycopg
import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.batch.display import Display, print_summary
from coordinator.cli.batch.follow import Follower
from coordinator.cli.batch.lines import spool_lines
from coordinator.cli.batch.resuming import connection_flags, resume_command
from coordinator.cli.batch.workers import LocalWorkers, can_work_here
from coordinator.cli.output import Row, plural, print_json, print_rows, say
from coordinator.cli.queries import call, change_batch, read
from coordinator.cli.request_flags import JobTimeLimit, RequestFlags, request_options
from coordinator.client.features.commands import submitter
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call
from coordinator.db.target import resolve_dsn
from coordinator.errors import CoordinatorError

_MAX_INTERRUPTIONS = 4  # that a line survives, beyond its retries
_MAX_WORKERS = 256
_MAX_DEFAULT_CONCURRENCY = 128

# Parameters, by the part of the work that reads them.
_FOR_WORKERS = {"concurrency", "directory"}
_FOR_FOLLOWING = {"replay", "keep_order", "progress", *_FOR_WORKERS}
_FOR_RESUMING = {"resume", "retry_failed", "resource", "capacity", "detach", "workers"}


@o.expand_flags
def batch(
    context: typer.Context,
    file: Annotated[str | None, typer.Argument(metavar="[FILE]")] = None,
    resource: Annotated[
        str | None, o.text_option("--resource", "-r", help="Each line takes a slot of this.")
    ] = None,
    capacity: o.Capacity = None,
    workers: Annotated[
        int | None,
        typer.Option(
            "--workers",
            "-w",
            min=0,
            max=_MAX_WORKERS,
            metavar="N",
            help="Local worker processes; 0 leaves the lines to others. Default: 1.",
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10_000,
            metavar="N",
            help="Lines at once in each. Default: 1 with --workers, else as many as there are "
            "slots, or CPUs if the resource is unlimited.",
        ),
    ] = None,
    name: Annotated[str | None, o.text_option("--name", help="Instead of a made-up name.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", help="Only enqueue, and print the batch's name.")
    ] = False,
    resume: Annotated[str | None, o.text_option(help="Continue this batch.")] = None,
    retry_failed: Annotated[
        bool,
        typer.Option("--retry-failed", help="With --resume: rerun failed and cancelled lines."),
    ] = False,
    replay: Annotated[
        bool, typer.Option("--replay", help="With --resume: print earlier lines' output again.")
    ] = False,
    directory: Annotated[
        str | None,
        o.text_option(metavar="DIR", help="Where local workers run. Default: where it was made."),
    ] = None,
    list_batches: Annotated[bool, typer.Option("--list", help="List the batches.")] = False,
    keep_order: Annotated[
        bool, typer.Option("--keep-order", "-k", help="Print output in the order of the lines.")
    ] = False,
    progress: Annotated[bool, typer.Option(help="Show how far it is.")] = True,
    retries: Annotated[
        int | None,
        typer.Option(min=0, max=1_000_000, metavar="N", help="Retry a failed line. Default: 0."),
    ] = None,
    timeout: JobTimeLimit = None,
    slots_variable: o.SlotsVariable = None,
    as_json: o.Json = False,
    **flags: Unpack[RequestFlags],
) -> None:
    """Run each line of FILE, or of standard input, as a durable job.

    Lines are commands for /bin/sh; blank lines and # comments are skipped. Each line's output is
    printed whole when it ends. The status is 1 unless every line completed. After Ctrl-C or a
    crash, --resume NAME continues without the file, and repeats no finished line.
    """
    _refuse_unused_flags(context)
    options = request_options({**flags, "timeout": timeout})
    if type(attempts := options.get("max_attempts")) is int:
        if (retries or 0) >= attempts > 0:
            raise typer.BadParameter(f"max_attempts={attempts} leaves no room for --retries")
        retries = attempts - 1 if retries is None else retries
    settings = request_options({"retries": retries, "slots_variable": slots_variable})
    if (retry_failed or replay) and resume is None:
        raise typer.BadParameter("--retry-failed and --replay need --resume NAME")
    if capacity is not None and resource is None and resume is None:
        raise typer.BadParameter("--capacity needs --resource NAME")
    if timeout == 0:
        raise typer.BadParameter("must be more than 0", param_hint="--time-limit")

    with Coordinator() as coordinator:
        if list_batches:
            _list(coordinator, as_json)
            return
        if resume is None:
            name = _random_name(file) if name is None else name
            options = {"max_attempts": 1 + (retries or 0) + _MAX_INTERRUPTIONS} | options
            options.setdefault("submitted_by", submitter(coordinator._core))
            new = {"name": name, "resource": "default" if resource is None else resource}
            new["directory"] = _checked_directory(directory or ".")
            _create(coordinator, file, new, capacity, settings, options)
        else:
            name = resume
            for earlier in read(coordinator, "batches", name=name) if resource is not None else ():
                if (own := earlier["resource"]) != resource:
                    raise CoordinatorError(f"batch {name} runs on {own}, not {resource}")
            if retry_failed:
                change_batch(coordinator, name, "retry")

        (opened,) = call(coordinator, "open_batch", batch=name, replay=replay)
        if resume and capacity is not None:
            coordinator.register_resource(opened["resource"], capacity, create_only=True)
        if detach:
            _report_detached(context, name, opened, as_json)
            return

        if concurrency is None:
            concurrency = 1 if workers is not None else _slots_here(coordinator, opened["resource"])
        works_here = workers != 0 and can_work_here(coordinator, opened["resource"])
        # Nothing is left to run if others have finished the lines, and only printing remains.
        (state,) = read(coordinator, "batches", name=name)
        count = (workers or 1) if works_here and state["unfinished"] else 0
        cwd = _checked_directory(directory or opened["directory"]) if count else ""
        done = f", {opened['ended']:,} done" if opened["ended"] else ""
        say(f"batch {name}: {plural(opened['lines'], 'line')} on {opened['resource']}{done}")

        display = Display(opened["lines"], opened["ended"], opened["failed"], progress=progress)
        follower = Follower(coordinator, name, display, in_order=keep_order, as_json=as_json)
        local = LocalWorkers(coordinator.dsn, name, opened["resource"], cwd, concurrency)
        try:
            follower.follow(local, count)
        except (CoordinatorError, OSError):
            say(f"to continue: {resume_command(context, name)}")
            raise
        since = opened["opened_at"] if resume and state["unfinished"] else None
        (row,) = call(coordinator, "batch_summary", batch=name, since=since)
        summary = row["batch_summary"]

    if as_json:
        print_json({"summary": summary})
    else:
        print_summary(
            summary, resume_command(context, name), stopped=follower.stopped_by is not None
        )
    if follower.stopped_by:
        raise typer.Exit(128 + follower.stopped_by)
    raise typer.Exit(0 if summary["completed"] == summary["lines"] and not follower.cut else 1)


def _refuse_unused_flags(context: typer.Context) -> None:
    given = context.params
    if given["directory"] == "":
        raise typer.BadParameter("it is empty", param_hint="--directory")
    if given["file"] is not None and (given["list_batches"] or given["resume"] is not None):
        raise typer.BadParameter("--list and --resume read no FILE")
    if given["list_batches"]:
        o.refuse_flags(context, given.keys() - {"list_batches", "as_json"}, "with --list")
    if given["resume"] is not None:
        fixed = given.keys() - {"as_json", *_FOR_RESUMING, *_FOR_FOLLOWING}
        o.refuse_flags(context, fixed, "with --resume: a batch keeps what it was made with")
    if given["detach"]:
        # --workers 0 and --no-progress ask for what --detach does anyway.
        unused = [name for name in (*_FOR_FOLLOWING, "workers") if given[name]]
        o.refuse_flags(context, unused, "with --detach, which runs and prints no line")
    if given["workers"] == 0:
        o.refuse_flags(context, _FOR_WORKERS, "with --workers 0: it is for local workers")


def _create(
    coordinator: Coordinator,
    file: str | None,
    new: dict[str, str],
    capacity: int | None,
    settings: dict[str, Any],
    options: dict[str, Any],
) -> None:
    if file is None and sys.stdin.isatty():
        raise typer.BadParameter("give a FILE of commands, pipe them in, or use - to type them")
    dsn = resolve_dsn(coordinator.dsn, coordinator.schema)  # refuses the service's URL
    with tempfile.TemporaryFile("w+") as pages:
        spool_lines(file or "-", pages)
        if capacity is not None:
            coordinator.register_resource(new["resource"], capacity, create_only=True)
        call(coordinator, "prune_batches")
        shared = {"batch": new["name"], "settings": settings, "options": options}
        with psycopg.connect(dsn, prepare_threshold=None) as transaction:
            coordinator._core.run(Call("create_batch", new, conn=transaction))
            for page in pages:
                lines = shared | {"lines": Json(page)}
                coordinator._core.run(Call("add_batch_lines", lines, conn=transaction))
            # Closed before anyone else can see it, and add a line.
            coordinator._core.run(Call("open_batch", {"batch": new["name"]}, conn=transaction))


def _random_name(file: str | None) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "-", Path(file or "").stem).strip("-")[:40]
    return f"{stem or 'batch'}-{secrets.token_hex(4)}"


def _checked_directory(directory: str) -> str:
    if not Path(directory).is_dir():
        raise CoordinatorError(f"there is no directory {directory} here: name one with --directory")
    return str(Path(directory).resolve())


def _slots_here(coordinator: Coordinator, name: str) -> int:
    resource = coordinator.resource(name)
    limits = filter(None, (resource.capacity, resource.per_host))
    return min(min(limits, default=os.cpu_count() or 1), _MAX_DEFAULT_CONCURRENCY)


def _report_detached(context: typer.Context, name: str, opened: Row, as_json: bool) -> None:
    if as_json:
        print_json({"batch": name, "resource": opened["resource"], "lines": opened["lines"]})
        return
    print(name, flush=True)
    place = shlex.join([opened["resource"], *connection_flags(context)])
    say(f"to run its lines, on any host: coordinator worker --shell -r {place}")
    say(f"to see their output: {resume_command(context, name, workers=0)}")


def _list(coordinator: Coordinator, as_json: bool) -> None:
    rows = read(coordinator, "batches", "created_at")
    columns = ["name", "resource", "lines", "unfinished", "created_at:created", "directory"]
    print_rows(rows, columns, as_json, empty="There are no batches.")
