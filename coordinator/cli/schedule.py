"""`coordinator schedule`."""

from typing import Annotated, Unpack

import typer

from coordinator import Coordinator, UnknownSchedule
from coordinator.cli import options as o
from coordinator.cli.output import cell, print_json, print_json_array, print_record, print_table
from coordinator.cli.queries import call
from coordinator.cli.request_flags import JobFlags, request_options
from coordinator.logs import printable

app = typer.Typer(help="List, set, pause and run cron schedules. With no command, list them.")

Cron = Annotated[str, typer.Argument(metavar="CRON", help='In quotes, such as "30 2 * * mon-fri".')]
Zone = Annotated[
    str | None,
    o.text_option("--timezone", "--tz", metavar="ZONE", help="As Europe/Berlin. Default: UTC."),
]

COLUMNS = ("name", "cron", "timezone", "task", "state", "next_at:next", "last_at:last")


class ScheduleFlags(JobFlags):
    timezone: Zone
    missed: Annotated[
        str | None,
        o.text_option(metavar="once|skip|all", help="Times that no client saw. Default: once."),
    ]
    overlap: Annotated[
        str | None,
        o.text_option(metavar="skip|wait|allow", help="While the last run goes on. Default: skip."),
    ]


@o.by_default(app)
@app.command("list")
def list_schedules(as_json: o.Json = False) -> None:
    """List the schedules."""
    with Coordinator() as coordinator:
        rows = coordinator.schedules()
    if as_json:
        print_json_array(rows)
        return
    print_table(
        [{**row, "state": row.paused * "paused", "skips": row.skips or None} for row in rows],
        (*COLUMNS, "last_state", "runs", "skips"),
        empty='No schedules. Add one: coordinator schedule set NAME "0 9 * * *" TASK',
    )


@app.command("set")
@o.expand_flags
def set_schedule(
    name: o.Name,
    cron: Cron,
    task: Annotated[str, typer.Argument(metavar="TASK")],
    args: Annotated[str, typer.Argument(metavar="[ARGS]", show_default=False)] = "{}",
    as_json: o.Json = False,
    **flags: Unpack[ScheduleFlags],
) -> None:
    """Create or replace a schedule. ARGS is a JSON object."""
    options = request_options(flags)
    with Coordinator() as coordinator:
        row = coordinator.set_schedule(name, cron, task, o.parse_object(args, "ARGS"), **options)
    if as_json:
        print_json(row)
    else:
        state = "is paused" if row.paused else f"runs next at {cell(row.next_at)}"
        print(printable(f"Schedule {name} {state}."))


@app.command()
def show(name: o.Name, as_json: o.Json = False) -> None:
    """Show a schedule, with its last run and why it last skipped one."""
    with Coordinator() as coordinator:
        (print_json if as_json else print_record)(coordinator.schedule(name))


@app.command()
def times(
    cron: Cron,
    timezone: Zone = None,
    count: Annotated[int, o.number_option("--count", "-n", help="How many.")] = 5,
    as_json: o.Json = False,
) -> None:
    """Show the next times of a cron line, on the clocks of its time zone."""
    with Coordinator() as coordinator:
        rows = call(coordinator, "cron_times", cron=cron, timezone=timezone, count=count)
    if as_json:
        print_json_array({"at": row["at"], **row["details"]} for row in rows)
    else:
        for row in rows:
            print(row["details"]["local"].replace("T", " "), row["details"]["timezone"])


@app.command()
def pause(name: o.Name) -> None:
    """Stop a schedule from firing."""
    with Coordinator() as coordinator:
        coordinator.pause_schedule(name)
    print(printable(f"Schedule {name} is paused."))


@app.command()
def resume(name: o.Name) -> None:
    """Let a paused schedule fire again, from its next time on."""
    with Coordinator() as coordinator:
        coordinator.resume_schedule(name)
        next_at = coordinator.schedule(name).next_at
    print(printable(f"Schedule {name} runs next at {cell(next_at)}."))


@app.command()
def run(name: o.Name, as_json: o.Json = False) -> None:
    """Enqueue a schedule's job now, and print its id."""
    with Coordinator() as coordinator:
        job = coordinator.run_schedule(name)
    print_json({"id": job.id} if as_json else job.id)


@app.command()
def drop(name: o.Name) -> None:
    """Remove a schedule. Its jobs go on."""
    with Coordinator() as coordinator:
        if not coordinator.drop_schedule(name):
            raise UnknownSchedule(f"unknown schedule {name!r}")
    print(printable(f"Schedule {name} is dropped."))
