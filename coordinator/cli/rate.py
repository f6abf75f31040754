"""`coordinator rate`."""

from typing import Annotated

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.output import plural, print_json, print_json_array, print_table

app = typer.Typer(help="Set rates, and see their levels.", no_args_is_help=True)

Resource = Annotated[str, typer.Argument(metavar="RESOURCE")]
Tenant = Annotated[str | None, o.text_option(help="This tenant's own rate.")]
PerTenant = Annotated[bool, typer.Option("--per-tenant", help="The rate that each tenant has.")]

HOLD_COLUMNS = ("tenant", "kind", "amount", "unit", "until")
_COLUMNS = (
    *("resource", "whose:for", "rule", "burst", "available", "learned:learned /s"),
    *("latency", "backpressures:refused", "retry_at"),
)


@app.command("list")
def list_rates(
    resource: o.OptionalResource = None,
    tenant: Annotated[str | None, o.text_option(help="Only this tenant's.")] = None,
    as_json: o.Json = False,
) -> None:
    """Show each rule, what it would allow now, and what an adaptive rate has learned."""
    with Coordinator() as coordinator:
        if resource is not None:
            coordinator.resource(resource)
        rows = coordinator.rates(resource, tenant=tenant)
        if as_json:
            print_json_array(rows)
            return
        holds = [row for row in coordinator.holds(resource=resource, tenant=tenant) if row.resource]
    shown = [
        {
            **row,
            "whose": row.tenant or ("each tenant" if row.per_tenant else None),
            "learned": row.amount if row.rule == "adaptive" else None,
            "backpressures": row.backpressures or None,
        }
        for row in rows
    ]
    print_table(shown, _COLUMNS, empty="No rate is set: try `coordinator rate set api 60/min`.")
    print_table(holds, ("resource", *HOLD_COLUMNS), title="Held back")


@app.command("set")
def set_rate(
    resource: Resource,
    rules: Annotated[list[str] | None, typer.Argument(metavar="[RULE]...")] = None,
    burst: Annotated[float | None, o.fraction_option(help="How many may start at once.")] = None,
    tenant: Tenant = None,
    per_tenant: PerTenant = False,
    adaptive: Annotated[
        bool, typer.Option("--adaptive", help="Learn the rate from backpressure, below the rules.")
    ] = False,
    initial_rate: Annotated[float | None, o.fraction_option(help="Requests a second.")] = None,
    min_rate: Annotated[float | None, o.fraction_option(help="Requests a second.")] = None,
    max_rate: Annotated[float | None, o.fraction_option(help="Requests a second.")] = None,
    step: Annotated[float | None, o.fraction_option(help="Each increase, once refused.")] = None,
    as_json: o.Json = False,
) -> None:
    """Replace a rate by RULEs such as 60/min and "90k tokens/min"."""
    if not rules and not adaptive:
        raise typer.BadParameter("give a rule such as 60/min, or --adaptive")
    with Coordinator() as coordinator:
        coordinator.set_rate(
            resource,
            "; ".join(rules) if rules else None,
            burst=burst,
            tenant=tenant,
            per_tenant=per_tenant,
            adaptive=adaptive,
            initial_rate=initial_rate,
            min_rate=min_rate,
            max_rate=max_rate,
            step=step,
        )
    list_rates(resource, tenant, as_json)


@app.command()
def drop(
    resource: Resource,
    tenant: Tenant = None,
    per_tenant: PerTenant = False,
    as_json: o.Json = False,
) -> None:
    """Remove a rate."""
    with Coordinator() as coordinator:
        coordinator.set_rate(resource, tenant=tenant, per_tenant=per_tenant)
    list_rates(resource, tenant, as_json)


@app.command()
def clear(
    resource: Resource,
    tenant: Annotated[str | None, o.text_option(help="Only this tenant's.")] = None,
    as_json: o.Json = False,
) -> None:
    """Lift a Retry-After, and forgive use that was reported above the estimates."""
    with Coordinator() as coordinator:
        cleared = coordinator.clear_hold(resource, tenant=tenant)
    if as_json:
        print_json({"cleared": cleared})
    else:
        print(f"Cleared {plural(cleared, 'hold')}.")
