"""`coordinator resource`."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.connection import read
from coordinator.cli.output import (
    Row,
    print_json,
    print_json_array,
    print_record,
    print_table,
    printable,
)
from coordinator.errors import CoordinatorError

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME")]
Reset = Annotated[
    list[str] | None,
    o.text_option(metavar="SETTING", help="Put a setting back to its default. Repeatable."),
]

HOST_COLUMNS = ("resource", "host", "capacity", "busy", "idle")
TENANT_COLUMNS = ("resource", "tenant", "slot_limit:limit", "share", "busy", "queued")


def print_resources(rows: Sequence[Row]) -> None:
    shown = [{**row, "slots": _slots(row), "delayed": row["delayed"] or None} for row in rows]
    counts = ("busy", "queued", "delayed", "completed", "failed", "cancelled", "interrupted")
    print_table(shown, ("name", "state", "slots", *counts))


def _slots(resource: Row) -> str:
    limits = [str(resource["capacity"])] if resource["capacity"] else []
    limits += [f"{resource['per_host']} per host"] if resource["per_host"] else []
    return ", ".join(limits) or "unlimited"


@app.callback(invoke_without_command=True)
def resource(context: typer.Context, as_json: o.Json = False) -> None:
    """List, create, change and pause resources. With no command, list them."""
    if context.invoked_subcommand is None:
        list_resources(as_json)
    elif as_json:
        raise typer.BadParameter(
            f"put it after `{context.invoked_subcommand}`", param_hint="--json"
        )


@app.command("list")
def list_resources(as_json: o.Json = False) -> None:
    """List the resources and their use."""
    with Coordinator() as coordinator:
        (print_json_array if as_json else print_resources)(coordinator.resources())


@app.command()
def show(name: Name, as_json: o.Json = False) -> None:
    """Show every setting and count, with hosts and tenants."""
    with Coordinator() as coordinator:
        record = coordinator.resource(name)
        hosts = read(coordinator, "hosts", "host", resource=name)
        tenants = read(coordinator, "tenants", "tenant", resource=name)
    if as_json:
        print_json({**record, "hosts": hosts, "tenants": tenants})
    else:
        print_record(record)
        print_table(hosts, HOST_COLUMNS[1:], title="Hosts")
        print_table(tenants, TENANT_COLUMNS[1:], title="Tenants")


@app.command("set", help="Create a resource, or change the settings given.")
@app.command("update", help="Change the settings given. The resource must exist.")
@app.command("create", help="Create a resource, with capacity 1 unless limited otherwise.")
def configure(
    context: typer.Context,
    name: Name,
    capacity: Annotated[int | None, o.number_option(help="Slots in all.")] = None,
    unlimited: Annotated[bool, typer.Option("--unlimited", help="No limit in all.")] = False,
    per_host: Annotated[int | None, o.number_option(help="Slots on each host.")] = None,
    tenant_limit: Annotated[int | None, o.number_option(help="Slots for each tenant.")] = None,
    fair_share: Annotated[
        bool | None, typer.Option(help="Divide slot time between tenants by their shares.")
    ] = None,
    rate: Annotated[
        str | None, o.text_option("--rate", metavar="RATE", help="Admissions, such as 60/min.")
    ] = None,
    burst: Annotated[float | None, o.fraction_option(help="How many may start at once.")] = None,
    adaptive: Annotated[bool | None, typer.Option(help="Learn the rate from backpressure.")] = None,
    tenant_rate: Annotated[
        str | None, o.text_option(metavar="RATE", help="The rate that each tenant has.")
    ] = None,
    lease: o.Lease = None,
    aging: Annotated[
        str | None,
        o.text_option(
            metavar="TIME|off", help="The wait that earns a point of priority. Default: 1s."
        ),
    ] = None,
    strict_priority: Annotated[bool | None, typer.Option(help="The same as --aging off.")] = None,
    interactive_bonus: Annotated[int | None, o.number_option(help="Default: 100.")] = None,
    verification_bonus: Annotated[int | None, o.number_option(help="Default: 200.")] = None,
    unblock_bonus: Annotated[int | None, o.number_option(help="Default: 50 each.")] = None,
    unblock_cap: Annotated[int | None, o.number_option(help="Default: 500.")] = None,
    max_depth: Annotated[
        int | None, o.number_option(help="Refuse requests while this many wait.")
    ] = None,
    queue_timeout: o.QueueTimeout = None,
    key_ttl: Annotated[
        float | None, o.duration_option(help="How long idempotency keys last. Default: 7d.")
    ] = None,
    notify: Annotated[bool | None, typer.Option(help="Wake waiters by NOTIFY.")] = None,
    backend: o.Description = None,
    model: o.Description = None,
    location: o.Description = None,
    metadata: o.Metadata = None,
    state: Annotated[
        str | None, o.text_option("--state", metavar="STATE", help="available, paused or draining.")
    ] = None,
    reset: Reset = None,
    as_json: o.Json = False,
) -> None:
    settings: dict[str, Any] = {
        "unlimited": unlimited or None,
        "per_host": per_host,
        "tenant_limit": tenant_limit,
        "fair_share": fair_share,
        "rate": rate,
        "burst": burst,
        "adaptive": adaptive,
        "tenant_rate": tenant_rate,
        "lease_ttl": lease,
        "aging": aging and ("off" if aging.lower() == "off" else o.parse_duration(aging)),
        "strict_priority": strict_priority,
        "interactive_bonus": interactive_bonus,
        "verification_bonus": verification_bonus,
        "unblock_bonus": unblock_bonus,
        "unblock_cap": unblock_cap,
        "max_depth": max_depth,
        "queue_timeout": queue_timeout,
        "key_ttl": key_ttl,
        "notify": notify,
        "backend": backend,
        "model": model,
        "location": location,
        "metadata": None if metadata is None else o.parse_object(metadata, "--metadata"),
        "state": state,
        "reset": _setting_names(reset),
    }
    with Coordinator() as coordinator:
        if context.info_name == "update":
            coordinator.resource(name)
        elif context.info_name == "create" and read(coordinator, "resources", name=name):
            raise CoordinatorError(f"resource {name} exists: change it with `resource update`")
        coordinator.register_resource(name, capacity, **settings)
        _print_one(coordinator, name, as_json)


@app.command("drain", help="Refuse new requests, and go on serving those that wait.")
@app.command("resume", help="Make a paused or draining resource available again.")
@app.command("pause", help="Admit nothing more. Requests still queue, and running ones go on.")
def change_state(context: typer.Context, name: Name, as_json: o.Json = False) -> None:
    with Coordinator() as coordinator:
        getattr(coordinator, str(context.info_name))(name)
        _print_one(coordinator, name, as_json)


@app.command()
def drop(name: Name, as_json: o.Json = False) -> None:
    """Remove a resource on which nothing waits or runs. History stays."""
    with Coordinator() as coordinator:
        coordinator.drop_resource(name)
    if as_json:
        print_json({"dropped": name})
    else:
        print(f"Dropped {printable(name)}.")


@app.command("host")
def set_host(
    name: Name,
    host: Annotated[str, typer.Argument(metavar="HOST")],
    capacity: Annotated[int | None, o.number_option(help="This host's slots.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to --per-host.")] = False,
    as_json: o.Json = False,
) -> None:
    """Give one host its own number of slots."""
    if reset == (capacity is not None):
        raise typer.BadParameter("give either --capacity N or --reset")
    with Coordinator() as coordinator:
        coordinator.set_host(name, host, capacity)
        rows = read(coordinator, "hosts", resource=name, host=host)
    _print_override(rows, HOST_COLUMNS, as_json)


@app.command("tenant")
def set_tenant(
    name: Name,
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    slot_limit: Annotated[
        int | None, o.number_option("--limit", "--slot-limit", help="This tenant's slots.")
    ] = None,
    share: Annotated[float | None, o.fraction_option(help="Its fair share. Default: 1.")] = None,
    reset: Reset = None,
    as_json: o.Json = False,
) -> None:
    """Give one tenant its own limit or share."""
    if slot_limit is None and share is None and not reset:
        raise typer.BadParameter("give --limit, --share or --reset")
    with Coordinator() as coordinator:
        names = _setting_names(reset)
        coordinator.set_tenant(name, tenant, slot_limit=slot_limit, share=share, reset=names)
        rows = read(coordinator, "tenants", resource=name, tenant=tenant)
    _print_override(rows, TENANT_COLUMNS, as_json)


def _setting_names(flags: list[str] | None) -> list[str] | None:
    aliases = {"lease": "lease_ttl", "limit": "slot_limit"}
    return flags and [aliases.get(flag, flag.replace("-", "_")) for flag in flags]


def _print_one(coordinator: Coordinator, name: str, as_json: bool) -> None:
    record = coordinator.resource(name)
    if as_json:
        print_json(record)
    else:
        print_resources([record])


def _print_override(rows: Sequence[Row], columns: Sequence[str], as_json: bool) -> None:
    if as_json:
        print_json(rows[0] if rows else None)
    else:
        print_table(rows, columns, empty="The resource's own settings apply.")
