"""`coordinator workspace` and `coordinator demand`."""

from enum import StrEnum
from typing import Annotated
from uuid import UUID

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_json, print_rows, print_table
from coordinator.cli.queries import call, read
from coordinator.cli.rate import HOLD_COLUMNS
from coordinator.cli.resource import Reset
from coordinator.logs import printable

app = typer.Typer(help="List and change workspaces, and who may serve them.", no_args_is_help=True)

_COLUMNS = (
    *("name", "id", "state", "created_at"),
    *("max_priority", "max_lease_ttl", "budgets", "max_machines"),
)
_DEMAND = ("workspace", "labels", "queued", "admissible", "reserved", "running", "oldest_queued_at")


class State(StrEnum):
    ACTIVE = "active"
    SUSPENDED = "suspended"
    DELETED = "deleted"


@app.command("list")
def list_workspaces(as_json: o.Json = False) -> None:
    """List the workspaces and their ids."""
    with Coordinator() as coordinator:
        rows = read(coordinator, "workspaces", "name")
    print_rows(rows, _COLUMNS, as_json, empty="no workspaces")


@app.command("set")
def set_workspace(
    name: o.Name,
    state: Annotated[
        State | None,
        typer.Option(case_sensitive=False, help="Suspended: queues nothing. Deleted: no access."),
    ] = None,
    id: Annotated[UUID | None, typer.Option(help="The id of a new one. Default: random.")] = None,
    max_priority: Annotated[
        int | None, typer.Option(help="The ceiling on its priority, with bonuses. At first 100.")
    ] = None,
    max_lease_ttl: Annotated[
        float | None, o.duration_option(help="The longest lease time it may ask for. At first 1h.")
    ] = None,
    budgets: Annotated[
        str | None,
        o.text_option(metavar="NAME,...", help="The common budgets that it may use: '' for none."),
    ] = None,
    max_machines: Annotated[
        int | None,
        o.number_option(help="The most that installation provisioners run for it at once."),
    ] = None,
    reset: Reset = None,
) -> None:
    """Create a workspace or change its settings, and print its id."""
    with Coordinator() as coordinator:
        made = coordinator.set_workspace(
            name,
            state=None if state is None else state.value,
            id=id,
            max_priority=max_priority,
            max_lease_ttl=max_lease_ttl,
            budgets=_names(budgets),
            max_machines=max_machines,
            reset=reset,
        )
    print(made)


@app.command()
def holds(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None, as_json: o.Json = False
) -> None:
    """Show holds and debts, which `rate clear` and `budget clear` lift."""
    with Coordinator() as coordinator:
        rows = coordinator.holds(tenant=name)
    print_rows(rows, ("resource", "budget", *HOLD_COLUMNS), as_json, empty="Nobody is held back.")


@app.command()
def policy(
    serve: Annotated[
        str | None,
        o.text_option(
            metavar="NAME,...",
            help="The workspaces that they may serve: '*' for all, '' for none.",
        ),
    ] = None,
    reserved_labels: Annotated[
        str | None,
        o.text_option(metavar="LABEL,...", help="Labels that only their runners may have."),
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show or change what installation provisioners may do."""
    with Coordinator() as coordinator:
        [settings] = call(
            coordinator,
            "configure_runners",
            installation_workspaces=_names(serve),
            reserved_labels=_names(reserved_labels),
        )
    del settings["details"]
    if as_json:
        print_json(settings)
    else:
        print_table([settings], tuple(settings), empty="")


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [*filter(None, map(str.strip, text.split(",")))]


def demand(
    workspace: Annotated[str | None, o.text_option(help="Only this workspace's.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show runner jobs by workspace and label set, and why they wait."""
    with Coordinator() as coordinator:
        rows = read(coordinator, "demand", "workspace", "labels", workspace=workspace)
        waits = call(coordinator, "runner_waits")
    print_rows(rows, _DEMAND, as_json, empty="no runner jobs")
    for wait in waits:
        if not as_json and workspace in (None, wait["workspace"]):
            whose = f"{wait['workspace']} {','.join(wait['labels'])}"
            print(printable(f"{whose}: {wait['jobs']} {wait['cause']}: {wait['reason']}"))
