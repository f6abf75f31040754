"""`coordinator enqueue`."""

import sys
from datetime import datetime
from typing import Annotated, Any, TypedDict, Unpack

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, say
from coordinator.cli.request_flags import IdempotencyKey, JobFlags, request_options
from coordinator.db.jsontext import MAX_BYTES
from coordinator.errors import TooLarge

_MAX_INPUT_BYTES = 16 * MAX_BYTES  # leaves room for indentation and escapes


class StartFlags(TypedDict):
    """When and where one job may start. For `enqueue` and `submit`."""

    delay: Annotated[float | None, o.duration_option(help="Start no sooner than this.")]
    run_at: Annotated[
        datetime | None,
        typer.Option(parser=o.parse_time, metavar="WHEN", help="Start no sooner than this time."),
    ]
    depends_on: Annotated[
        list[int] | None,
        typer.Option(metavar="ID", help="Start once this request has ended. Repeatable."),
    ]
    on_dependency_failure: Annotated[
        str | None,
        o.text_option(metavar="cancel|fail|run", help="If one does not complete. Default: cancel."),
    ]
    release: Annotated[str | None, o.text_option(help="Only on workers of this release.")]
    labels: Annotated[
        list[str] | None,
        o.text_option("--label", help="Only on a runner with this label. Repeatable."),
    ]
    idempotency_key: IdempotencyKey


class EnqueueFlags(JobFlags, StartFlags):
    pass


def check_start_flags(options: dict[str, Any]) -> None:
    if "on_dependency_failure" in options and "depends_on" not in options:
        raise typer.BadParameter("--on-dependency-failure needs --depends-on ID")
    if "labels" in options and "release" in options:
        raise typer.BadParameter("give --label or --release: a runner has no release")


@o.expand_flags
def enqueue(
    task: Annotated[str, typer.Argument(metavar="TASK")],
    args: Annotated[str, typer.Argument(metavar="[ARGS]", show_default=False)] = "{}",
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the job, and print its result as JSON.")
    ] = False,
    as_json: o.Json = False,
    **flags: Unpack[EnqueueFlags],
) -> None:
    """Add a job, and print its id. ARGS is a JSON object, or - to read one from standard input."""
    arguments = o.parse_object(_standard_input() if args == "-" else args, "ARGS")
    options = request_options(flags)
    check_start_flags(options)
    with Coordinator() as coordinator:
        job = coordinator.enqueue(task, arguments, **options)
        if not wait:
            print_json({"id": job.id} if as_json else job.id)
        elif as_json:
            print_json({"id": job.id, "result": job.result()})
        else:
            say(f"waiting for job {job.id}")
            print_json(job.result())


def _standard_input() -> bytes:
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise TooLarge(f"the arguments are over the limit of {MAX_BYTES:,} bytes")
    return data
