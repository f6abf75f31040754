"""Models' prices and fallbacks, remote runtimes, and the record of what calls have cost."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import TypedDict, Unpack
from uuid import UUID

from coordinator.client.bulk import Names
from coordinator.client.core import Core
from coordinator.client.plans import Plan, Stream, records
from coordinator.client.reports import ended_between, where_of
from coordinator.db.operations import Call, Filter, Read
from coordinator.errors import UnknownHost
from coordinator.model_names import model_key
from coordinator.records import Record


class RemoteModel(TypedDict, total=False):
    runtime_model: str
    """What the provider calls it."""
    aliases: Sequence[str]
    parallel: int


class CallFilters(TypedDict, total=False):
    """Each is a value or a list of values."""

    model: Names
    runtime: Names
    tenant: Names
    token_name: Names
    token_id: UUID | Sequence[UUID] | None


def set_model(
    core: Core,
    name: str,
    *,
    input_price: float | Decimal | None = None,
    output_price: float | Decimal | None = None,
    cached_input_price: float | Decimal | None = None,
    cache_write_price: float | Decimal | None = None,
    currency: str | None = None,
    fallbacks: str | Sequence[str] | None = None,
) -> Plan[None]:
    """Replace a model's prices, each for a million tokens, and its fallbacks.

    `currency` is the kind that budgets count, by default `usd`. The name alone removes them all.
    """
    arguments = {
        "name": name,
        "input_price": input_price,
        "output_price": output_price,
        "cached_input_price": cached_input_price,
        "cache_write_price": cache_write_price,
        "currency": currency,
        "fallbacks": [fallbacks] if isinstance(fallbacks, str) else fallbacks,
    }
    yield Call("set_model", arguments)


def model_settings(core: Core) -> Plan[list[Record]]:
    """The prices and fallbacks of each name that has any, served or not."""
    return records(Read("model_settings", order_by=["model"]))


def set_runtime(
    core: Core,
    name: str,
    url: str,
    models: Mapping[str, RemoteModel],
    *,
    key_header: str | None = None,
) -> Plan[None]:
    """Declare a hosted provider for the gateway, or replace its declaration.

    Its calls wait on the resource `runtime:NAME`, which can be given a rate and a budget.
    """
    yield Call(
        "set_runtime", {"name": name, "url": url, "models": models, "key_header": key_header}
    )


def drop_runtime(core: Core, name: str) -> Plan[None]:
    """Remove a hosted provider that has no calls, with its resource. Prices and history stay."""
    call = Call("drop_runtime", {"name": name})
    try:
        yield call
    except UnknownHost:
        if not call.sent:  # else it was dropped by the call whose reply was lost
            raise


def runtimes(core: Core) -> Plan[list[Record]]:
    """Each remote runtime, by name."""
    return records(Read("runtimes", order_by=["name"]))


def model_calls(
    core: Core,
    *,
    since: datetime | timedelta | None = None,
    until: datetime | timedelta | None = None,
    limit: int | None = None,
    newest_first: bool = False,
    **filters: Unpack[CallFilters],
) -> Stream[Record]:
    """Iterate over ended calls to models as over `history`, with their token and their cost."""
    where, keys = where_of(filters, CallFilters), ["finished_at", "id", "attempt"]
    where = [in_any_spelling(each) for each in where]
    return ended_between(
        Read("model_calls", where, keys, limit), Record, since, until, newest_first
    )


def in_any_spelling(condition: Filter) -> Filter:
    column, comparison, value = condition
    if column != "model" or value is None:
        return condition
    keys = [model_key(str(name)) for name in (value if comparison == "in" else [value])]
    return "model_key", "in", keys
