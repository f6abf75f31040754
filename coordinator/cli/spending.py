"""The part of `coordinator models` about prices, remote runtimes and what calls have cost."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import typer

from coordinator import Coordinator
from coordinator.cli import options as o
from coordinator.cli.export import write_csv
from coordinator.cli.output import (
    Row,
    print_dropped,
    print_json,
    print_json_array,
    print_table,
    say,
)
from coordinator.cli.queries import call, read
from coordinator.cli.status import TABLE_ROWS
from coordinator.client.features.spending import RemoteModel
from coordinator.db.schema.views import view_columns
from coordinator.logs import printable
from coordinator.money import describe_cost, describe_price

app = typer.Typer()

Price = Annotated[float | None, o.fraction_option(help="For a million tokens.")]

_CALL_COLUMNS = (
    *("id", "finished_at:finished", "state", "model", "runtime", "fallback_for", "tenant", "token"),
    *("input_tokens:input", "output_tokens:output", "cost", "waited", "ran"),
)


def print_settings(rows: Sequence[Row], title: str = "") -> None:
    shown = [
        {**row, "price": describe_price(row), "note": None if row["served"] else "not served"}
        for row in rows
    ]
    print_table(shown, ("model", "price:price per million", "fallbacks", "note"), title=title)


def print_runtimes(rows: Sequence[Row], title: str = "") -> None:
    print_table(
        [{**row, "models": sorted(row["models"])} for row in rows],
        ("name", "url", "key_variable:key in", "key_header", "held_until", "models"),
        title=title,
        empty="" if title else "no remote runtimes",
    )


@app.command("set")
def set_model(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    input_price: Price = None,
    output_price: Price = None,
    cached_input_price: Price = None,
    cache_write_price: Price = None,
    currency: Annotated[
        str | None, o.text_option(metavar="KIND", help="What budgets count. Default: usd.")
    ] = None,
    fallback: Annotated[
        list[str] | None, o.text_option(metavar="MODEL", help="All of them, in order. Repeatable.")
    ] = None,
    no_price: Annotated[bool, typer.Option("--no-price", help="Remove its prices.")] = False,
    no_fallbacks: Annotated[bool, typer.Option("--no-fallbacks", help="Remove them.")] = False,
    as_json: o.Json = False,
) -> None:
    """Change a model's prices, or the models that the gateway falls back to. The rest stays."""
    prices: dict[str, Any] = {
        "input_price": input_price,
        "output_price": output_price,
        "cached_input_price": cached_input_price,
        "cache_write_price": cache_write_price,
        "currency": currency,
    }
    given = {name: value for name, value in prices.items() if value is not None}
    if (given and no_price) or (fallback and no_fallbacks):
        raise typer.BadParameter("a setting cannot be both given and removed")
    if not (given or fallback or no_price or no_fallbacks):
        raise typer.BadParameter("give a price or a fallback, or remove one")
    with Coordinator() as coordinator:
        old = next(iter(call(coordinator, "settings_of_model", model=model)), {})
        kept = {} if no_price else {name: old.get(name) for name in prices}
        fallbacks = None if no_fallbacks else fallback or old.get("fallbacks")
        coordinator.set_model(model, **kept | given, fallbacks=fallbacks)
        rows = call(coordinator, "settings_of_model", model=model)
    if as_json:
        print_json(rows[0] if rows else None)
    elif rows:
        print_settings(rows)
    else:
        print(printable(f"{model} has no price or fallbacks of its own."))


@app.command()
def runtimes(as_json: o.Json = False) -> None:
    """List the remote runtimes."""
    with Coordinator() as coordinator:
        (print_json_array if as_json else print_runtimes)(coordinator.runtimes())


@app.command()
def set_runtime(
    name: o.Name,
    url: Annotated[str, o.text_option("--url", metavar="URL", help="The provider's base URL.")],
    model: Annotated[
        list[str],
        o.text_option(
            metavar="NAME[=THEIRS]", help="A model, and what the provider calls it. Repeatable."
        ),
    ],
    key_header: Annotated[
        str | None, o.text_option(help="The header for its key, if not the usual one.")
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Declare a hosted provider for the gateway, or replace its declaration."""
    models: dict[str, RemoteModel] = {}
    for ours, renamed, theirs in (each.partition("=") for each in model):
        if ours in models:
            raise typer.BadParameter(f"{ours} is given twice", param_hint="--model")
        models[ours] = {"runtime_model": theirs} if renamed else {}
    with Coordinator() as coordinator:
        coordinator.set_runtime(name, url, models, key_header=key_header)
        rows = read(coordinator, "runtimes", name=name)
    if as_json:
        print_json(rows[0])
    else:
        print_runtimes(rows)


@app.command()
def drop_runtime(name: o.Name, as_json: o.Json = False) -> None:
    """Remove a hosted provider that has no calls. Prices and history stay."""
    with Coordinator() as coordinator:
        coordinator.drop_runtime(name)
    print_dropped(name, as_json)


@app.command()
def calls(
    model: o.Filter = None,
    runtime: o.Filter = None,
    tenant: o.Filter = None,
    token: Annotated[str | None, o.text_option(help="Only the token of this name or id.")] = None,
    since: Annotated[
        datetime | None, o.moment_option("An age such as 2h, or a time such as 2031-05-17T09:30.")
    ] = None,
    until: Annotated[datetime | None, o.moment_option("Likewise.")] = None,
    limit: o.Limit = None,
    as_json: o.Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every match as CSV.")] = False,
) -> None:
    """Show ended calls to models with their token and cost, the latest last."""
    if as_json and as_csv:
        raise typer.BadParameter("choose one of csv and json")
    if limit is None and not (as_json or as_csv):
        limit = TABLE_ROWS
    filters: dict[str, Any] = {"model": model, "runtime": runtime, "tenant": tenant}
    filters |= {"since": since, "until": until, **_token_filter(token)}
    with Coordinator() as coordinator:
        rows: Iterable[Row] = coordinator.model_calls(**filters)
        latest: list[Row] = []
        if limit:
            latest += coordinator.model_calls(**filters, newest_first=True, limit=limit + 1)
            rows = reversed(latest[:limit])
        if as_csv:
            write_csv(rows, view_columns()["model_calls"])
        elif as_json:
            print_json_array(rows)
        else:
            _print_calls([*rows])
            if limit and len(latest) > limit:
                say(f"these are the latest {limit}; --limit 0 shows all")


def _token_filter(token: str | None) -> Row:
    try:
        return {"token_id": None if token is None else UUID(token)}
    except ValueError:
        return {"token_name": token}


def _print_calls(rows: Sequence[Row]) -> None:
    shown = [
        {**row, "token": row["token_name"] or row["token_id"], "cost": describe_cost(row)}
        for row in rows
    ]
    print_table(shown, _CALL_COLUMNS, empty="No call matches.")
    for currency in sorted({row["currency"] for row in rows if row["cost"] is not None}):
        priced = [row for row in rows if row["currency"] == currency and row["cost"] is not None]
        total = sum((row["cost"] for row in priced), Decimal())
        estimated = any(row["estimated"] for row in priced)
        cost = describe_cost({"cost": total, "currency": currency, "estimated": estimated})
        print(f"These cost {cost}.")
