"""`coordinator budget`."""

from typing import Annotated, Any

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import print_dropped, print_json, print_json_array, print_table
from coordinator.errors import UnknownBudget

app = typer.Typer(help="Set budgets, charge them, and see what is left.", no_args_is_help=True)

Reservation = Annotated[str, typer.Argument(metavar="RESERVATION")]
Amounts = Annotated[list[str], typer.Argument(metavar="KIND=N...")]
Tenant = Annotated[str | None, o.text_option(help="Whose account, in a per-tenant budget.")]

_COLUMNS = (
    "budget",
    "whose:for",
    "kind",
    "limit",
    "used",
    "remaining",
    "debt",
    "period_end:renews",
)


@app.command("list")
def list_budgets(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    tenant: Tenant = None,
    as_json: o.Json = False,
) -> None:
    """Show what is used and what is left."""
    with Coordinator() as coordinator:
        rows = coordinator.budgets(name, tenant=tenant)
    if not rows and name is not None and tenant is None:
        raise UnknownBudget(f"there is no budget {name!r}")
    if as_json:
        print_json_array(rows)
        return
    shown = [
        {**row, "whose": row.tenant or ("each tenant" if row.per_tenant else None)}
        | {"debt": row.debt or None}
        for row in rows
    ]
    print_table(shown, _COLUMNS, empty="No budget is set: try `coordinator budget set llm usd=50`.")


@app.command("set")
def set_budget(
    name: o.Name,
    limits: Amounts,
    per_tenant: Annotated[
        bool, typer.Option("--per-tenant", help="Each tenant has the limits to itself.")
    ] = False,
    period: Annotated[str | None, o.text_option(metavar="day|month", help="It renews.")] = None,
    time_zone: Annotated[str | None, o.text_option(help="Of its midnight. Default: UTC.")] = None,
    tenant: Annotated[str | None, o.text_option(help="Set this tenant's own limits.")] = None,
    as_json: o.Json = False,
) -> None:
    """Create a budget or replace its limits, such as usd=50 tokens=2e6. KIND=null only counts."""
    shape: dict[str, Any] = {"per_tenant": per_tenant or None, "period": period}
    with Coordinator() as coordinator:
        amounts = o.parse_amounts(limits)
        coordinator.set_budget(name, amounts, time_zone=time_zone, tenant=tenant, **shape)
    list_budgets(name, tenant, as_json)


@app.command()
def drop(name: o.Name, as_json: o.Json = False) -> None:
    """Remove a budget. What waits for it goes ahead."""
    with Coordinator() as coordinator:
        coordinator.drop_budget(name)
    print_dropped(name, as_json)


@app.command()
def reserve(
    name: o.Name,
    reservation: Reservation,
    charges: Amounts,
    tenant: Tenant = None,
    up_to: Annotated[
        list[str] | None, o.text_option(metavar="KIND=N", help="A larger block, if it fits.")
    ] = None,
) -> None:
    """Charge all the amounts or none, once for each RESERVATION id. Prints the grant as JSON."""
    with Coordinator() as coordinator:
        asked, block = o.parse_amounts(charges), o.parse_amounts(up_to)
        print_json(coordinator.reserve(name, reservation, asked, tenant=tenant, up_to=block))


@app.command()
def settle(
    name: o.Name,
    reservation: Reservation,
    used: Amounts,
    tenant: Tenant = None,
    as_json: o.Json = False,
) -> None:
    """Replace a reservation's estimate by what was used."""
    with Coordinator() as coordinator:
        coordinator.settle(name, reservation, o.parse_amounts(used), tenant=tenant)
    list_budgets(name, tenant, as_json)


@app.command()
def clear(
    name: o.Name,
    tenant: Annotated[str | None, o.text_option(help="Only this tenant's.")] = None,
    used: Annotated[
        list[str] | None, o.text_option(metavar="KIND=N", help="What was really used.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Forgive use above the limits."""
    with Coordinator() as coordinator:
        coordinator.clear_debt(name, tenant=tenant, used=o.parse_amounts(used) if used else None)
    list_budgets(name, None, as_json)
