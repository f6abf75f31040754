"""`coordinator resource`."""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict, Unpack, cast

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import (
    Row,
    print_dropped,
    print_json,
    print_json_array,
    print_record,
    print_table,
)
from coordinator.cli.queries import read
from coordinator.errors import CoordinatorError

app = typer.Typer(help="List, create, change and pause resources. With no command, list them.")


def _parse_setting_name(flag: str) -> str:
    return {"lease": "lease_ttl", "limit": "slot_limit"}.get(flag, flag.replace("-", "_"))


def _parse_aging(text: str) -> float | str:
    return "off" if text.lower() == "off" else o.parse_duration(text)


Description = Annotated[str | None, o.text_option(metavar="TEXT", help="Describes the resource.")]
Declared = Annotated[
    bool | None, typer.Option(help="--no-declared forgets all that was set for it.")
]
Reset = Annotated[
    list[str] | None,
    o.text_option(
        metavar="SETTING",
        parser=_parse_setting_name,
        help="Put a setting back to its default. Repeatable.",
    ),
]


class ResourceFlags(TypedDict):
    """The keys of `ResourceSettings`."""

    unlimited: Annotated[bool | None, typer.Option("--unlimited", help="No limit in all.")]
    per_host: Annotated[int | None, o.number_option(help="Slots on each host.")]
    slots_per_device: Annotated[
        int | None, o.number_option(help="Slots that make one device, for --devices.")
    ]
    backfill: Annotated[
        bool | None, typer.Option(help="Lend held-back slots to work that ends in time.")
    ]
    default_time_limit: Annotated[
        float | None, o.duration_option(help="The time limit of requests that give none.")
    ]
    max_time_limit: Annotated[float | None, o.duration_option(help="Refuse a longer time limit.")]
    declared_hosts_only: Annotated[
        bool | None, typer.Option(help="Only hosts named with `resource host` have slots.")
    ]
    declared_tenants_only: Annotated[
        bool | None, typer.Option(help="Only tenants named with `resource tenant` may ask.")
    ]
    tenant_limit: Annotated[int | None, o.number_option(help="Slots for each tenant.")]
    fair_share: Annotated[
        bool | None, typer.Option(help="Divide slot time between tenants by their shares.")
    ]
    rate: Annotated[
        str | None, o.text_option("--rate", metavar="RATE", help="Admissions, such as 60/min.")
    ]
    burst: Annotated[float | None, o.fraction_option(help="How many may start at once.")]
    adaptive: Annotated[bool | None, typer.Option(help="Learn the rate from backpressure.")]
    tenant_rate: Annotated[
        str | None, o.text_option(metavar="RATE", help="The rate that each tenant has.")
    ]
    budget: Annotated[str | None, o.text_option(help="Charge all its requests to this budget.")]
    lease_ttl: o.Lease
    aging: Annotated[
        Any,
        o.text_option(
            metavar="TIME|off",
            parser=_parse_aging,
            help="The wait that earns a point of priority. Default: 1s.",
        ),
    ]
    strict_priority: Annotated[bool | None, typer.Option(help="The same as --aging off.")]
    interactive_bonus: Annotated[int | None, o.number_option(help="Default: 100.")]
    verification_bonus: Annotated[int | None, o.number_option(help="Default: 200.")]
    unblock_bonus: Annotated[int | None, o.number_option(help="Default: 50 each.")]
    unblock_cap: Annotated[int | None, o.number_option(help="Default: 500.")]
    max_depth: Annotated[int | None, o.number_option(help="Refuse requests while this many wait.")]
    queue_timeout: o.QueueTimeout
    key_ttl: Annotated[
        float | None, o.duration_option(help="How long idempotency keys last. Default: 7d.")
    ]
    notify: Annotated[bool | None, typer.Option(help="Wake waiters by NOTIFY.")]
    backend: Description
    model: Description
    location: Description
    metadata: o.Metadata
    state: Annotated[
        str | None, o.text_option("--state", metavar="STATE", help="available, paused or draining.")
    ]
    reset: Reset


HOST_COLUMNS = (
    "resource",
    "host",
    "capacity",
    "busy",
    "idle",
    "disabled_slots:disabled",
    "tags",
    "note",
)
TENANT_COLUMNS = ("resource", "tenant", "slot_limit:limit", "share", "busy", "queued")


def print_resources(rows: Sequence[Row]) -> None:
    shown = [{**row, "slots": _slots(row), "delayed": row["delayed"] or None} for row in rows]
    counts = ("busy", "queued", "delayed", "completed", "failed", "cancelled", "interrupted")
    print_table(shown, ("name", "state", "slots", *counts, "budget"))


def describe_hosts(hosts: Sequence[Row], resources: Sequence[Row]) -> list[dict[str, Any]]:
    strict = {row["name"] for row in resources if row["declared_hosts_only"]}

    def note(host: Row) -> str:
        if not host["declared"]:
            return "not declared" * (host["resource"] in strict)
        return "no worker" * (not host["workers"] and not host["busy"])

    return [{**row, "note": note(row)} for row in hosts]


def _slots(resource: Row) -> str:
    limits = [str(resource["capacity"])] if resource["capacity"] else []
    limits += [f"{resource['per_host']} per host"] if resource["per_host"] else []
    return ", ".join(limits) or "unlimited"


@o.by_default(app)
@app.command("list")
def list_resources(as_json: o.Json = False) -> None:
    """List the resources and their use."""
    with Coordinator() as coordinator:
        (print_json_array if as_json else print_resources)(coordinator.resources())


@app.command()
def show(name: o.Name, as_json: o.Json = False) -> None:
    """Show every setting and count, with hosts and tenants."""
    with Coordinator() as coordinator:
        record = coordinator.resource(name)
        hosts = read(coordinator, "hosts", "host", resource=name)
        tenants = read(coordinator, "tenants", "tenant", resource=name)
    if as_json:
        print_json({**record, "hosts": hosts, "tenants": tenants})
    else:
        print_record({**record, "unlimited": None} if record["per_host"] else record)
        print_table(describe_hosts(hosts, [record]), HOST_COLUMNS[1:], title="Hosts")
        print_table(tenants, TENANT_COLUMNS[1:], title="Tenants")


@app.command("set", help="Create a resource, or change the settings given.")
@app.command("update", help="Change the settings given. The resource must exist.")
@app.command("create", help="Create a resource, with capacity 1 unless limited otherwise.")
@o.expand_flags
def configure(
    context: typer.Context,
    name: o.Name,
    capacity: Annotated[int | None, o.number_option(help="Slots in all.")] = None,
    as_json: o.Json = False,
    **settings: Unpack[ResourceFlags],
) -> None:
    with Coordinator() as coordinator:
        if context.info_name == "update":
            coordinator.resource(name)
        elif context.info_name == "create" and read(coordinator, "resources", name=name):
            raise CoordinatorError(f"resource {name} exists: change it with `resource update`")
        coordinator.register_resource(name, capacity, **cast(Any, settings))
        _print_one(coordinator, name, as_json)


@app.command("drain", help="Refuse new requests, and go on serving those that wait.")
@app.command("resume", help="Make a paused or draining resource available again.")
@app.command("pause", help="Admit nothing more. Requests still queue, and running ones go on.")
def change_state(context: typer.Context, name: o.Name, as_json: o.Json = False) -> None:
    with Coordinator() as coordinator:
        getattr(coordinator, str(context.info_name))(name)
        _print_one(coordinator, name, as_json)


@app.command()
def drop(name: o.Name, as_json: o.Json = False) -> None:
    """Remove a resource on which nothing waits or runs. History stays."""
    with Coordinator() as coordinator:
        coordinator.drop_resource(name)
    print_dropped(name, as_json)


@app.command("host")
def set_host(
    name: o.Name,
    host: Annotated[str, typer.Argument(metavar="HOST")],
    capacity: Annotated[int | None, o.number_option(help="This host's slots.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Go back to --per-host.")] = False,
    tags: Annotated[
        list[str] | None,
        o.text_option("--tags", "--tag", metavar="TAG,...", help="All its tags; '' for none."),
    ] = None,
    disabled_slots: Annotated[
        list[str] | None,
        o.text_option(metavar="N,...", help="All the slots that nobody gets; '' for none."),
    ] = None,
    declared: Declared = None,
    as_json: o.Json = False,
) -> None:
    """Declare a host, and set its number of slots, its tags or its disabled slots."""
    settings: dict[str, Any] = {
        "tags": _listed(tags),
        "disabled_slots": _slot_numbers(_listed(disabled_slots)),
        "declared": declared,
    }
    if reset and (capacity is not None or declared is False):
        raise typer.BadParameter("--reset goes with neither --capacity nor --no-declared")
    changes = capacity is not None or any(value is not None for value in settings.values())
    if not (changes or reset):
        changes = settings["declared"] = True
    with Coordinator() as coordinator:
        if changes:
            coordinator.set_host(name, host, capacity, **settings)
        if reset:
            coordinator.set_host(name, host)
        rows = read(coordinator, "hosts", resource=name, host=host)
        rows = rows if as_json else describe_hosts(rows, [coordinator.resource(name)])
    _print_override(rows, HOST_COLUMNS, as_json)


def _listed(texts: list[str] | None) -> list[str] | None:
    return None if texts is None else " ".join(texts).replace(",", " ").split()


def _slot_numbers(words: list[str] | None) -> list[int] | None:
    try:
        return None if words is None else [int(word) for word in words]
    except ValueError:
        raise typer.BadParameter("give numbers, as 1,3", param_hint="--disabled-slots") from None


@app.command("tenant")
def set_tenant(
    name: o.Name,
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    slot_limit: Annotated[
        int | None, o.number_option("--limit", "--slot-limit", help="This tenant's slots.")
    ] = None,
    share: Annotated[float | None, o.fraction_option(help="Its fair share. Default: 1.")] = None,
    reset: Reset = None,
    declared: Declared = None,
    as_json: o.Json = False,
) -> None:
    """Declare a tenant, and set its own limit or share."""
    with Coordinator() as coordinator:
        coordinator.set_tenant(
            name, tenant, slot_limit=slot_limit, share=share, reset=reset, declared=declared
        )
        rows = read(coordinator, "tenants", resource=name, tenant=tenant)
    _print_override(rows, TENANT_COLUMNS, as_json)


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
