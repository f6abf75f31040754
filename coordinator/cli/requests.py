"""`coordinator enqueue` and `recover`."""

import sys
from datetime import datetime
from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, print_record, say
from coordinator.db.jsontext import MAX_BYTES
from coordinator.errors import TooLarge

_MAX_INPUT_BYTES = 16 * MAX_BYTES  # leaves room for indentation and escapes


def enqueue(
    task: Annotated[str, typer.Argument(metavar="TASK")],
    args: Annotated[str, typer.Argument(metavar="[ARGS]", show_default=False)] = "{}",
    resource: Annotated[
        str | None, o.text_option("--resource", "-r", help="Default: default.")
    ] = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the job, and print its result as JSON.")
    ] = False,
    delay: Annotated[float | None, o.duration_option(help="Start no sooner than this.")] = None,
    run_at: Annotated[
        datetime | None,
        typer.Option(parser=o.parse_time, metavar="WHEN", help="Start no sooner than this time."),
    ] = None,
    max_attempts: Annotated[int | None, o.number_option(help="Default: the task's, or 3.")] = None,
    timeout: Annotated[float | None, o.duration_option(help="Each attempt's time limit.")] = None,
    stop_grace: o.StopGrace = None,
    backoff: Annotated[float | None, o.duration_option(help="The first retry's delay.")] = None,
    depends_on: Annotated[
        list[int] | None,
        typer.Option(metavar="ID", help="Start once this request has ended. Repeatable."),
    ] = None,
    on_dependency_failure: Annotated[
        str | None,
        o.text_option(metavar="cancel|fail|run", help="If one does not complete. Default: cancel."),
    ] = None,
    release: Annotated[str | None, o.text_option(help="Only on workers of this release.")] = None,
    label: Annotated[
        list[str] | None, o.text_option(help="Only on a runner with this label. Repeatable.")
    ] = None,
    lease: o.Lease = None,
    priority: o.Priority = None,
    interactive: o.Interactive = False,
    verification: o.Verification = False,
    unblocks: o.Unblocks = None,
    tenant: o.Tenant = None,
    weight: o.Weight = None,
    also: o.Also = None,
    cost: o.Cost = None,
    budget: o.Budget = None,
    queue_timeout: o.QueueTimeout = None,
    idempotency_key: o.IdempotencyKey = None,
    agent: o.Label = None,
    mission: o.Label = None,
    assignment: o.Label = None,
    execution: o.Label = None,
    metadata: o.Metadata = None,
    more: o.MoreOptions = None,
    as_json: o.Json = False,
) -> None:
    """Add a job, and print its id. ARGS is a JSON object, or - to read one from standard input."""
    arguments = o.parse_object(_standard_input() if args == "-" else args, "ARGS")
    options = o.request_options(
        resource=resource,
        delay=delay,
        run_at=run_at,
        max_attempts=max_attempts,
        timeout=timeout,
        stop_grace=stop_grace,
        backoff=backoff,
        depends_on=depends_on,
        on_dependency_failure=on_dependency_failure,
        release=release,
        labels=label or None,
        lease_ttl=lease,
        priority=priority,
        interactive=interactive,
        verification=verification,
        unblocks=unblocks,
        tenant=tenant,
        weight=weight,
        also=also,
        cost=cost,
        budget=budget,
        queue_timeout=queue_timeout,
        idempotency_key=idempotency_key,
        agent=agent,
        mission=mission,
        assignment=assignment,
        execution=execution,
        metadata=metadata,
        more=more,
    )
    if "on_dependency_failure" in options and "depends_on" not in options:
        raise typer.BadParameter("--on-dependency-failure needs --depends-on ID")
    if "labels" in options and "release" in options:
        raise typer.BadParameter("give --label or --release: a runner has no release")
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


def recover(
    resource: Annotated[str | None, typer.Argument(metavar="[RESOURCE]")] = None,
    as_json: o.Json = False,
) -> None:
    """Take back expired leases, admit what can run, and check the ledgers.

    Live clients do this by themselves. The status is 1 if a ledger is inconsistent.
    """
    with Coordinator() as coordinator:
        report = coordinator.recover(resource)
    if as_json:
        print_json(report)
    else:
        print_record({key: value for key, value in report.items() if key != "actions"})
        for action in report.actions or ():
            print_record({"action": action})
    raise typer.Exit(1 if report.inconsistent else 0)
