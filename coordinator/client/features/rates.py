"""Declaring and reading rates. What a holder asks of them is in `permits`."""

from typing import TypedDict, Unpack

from coordinator.client.core import Core
from coordinator.client.plans import Plan, records, scalar
from coordinator.db.operations import Call, Read
from coordinator.errors import InvalidArgument
from coordinator.records import Record


class RateSettings(TypedDict, total=False):
    burst: float | None
    tenant: str | None
    """Set this tenant's own rate."""
    per_tenant: bool | None
    """Set the rate that each tenant has by default."""
    adaptive: bool | None
    initial_rate: float | None
    """This and the next three shape an adaptive rate, in requests a second."""
    min_rate: float | None
    max_rate: float | None
    step: float | None


def set_rate(
    core: Core, resource: str, rate: str | None = None, **settings: Unpack[RateSettings]
) -> Plan[None]:
    """Replace one rate, such as "60/min, 90k tokens/min". With none and not adaptive, remove it."""
    if unknown := settings.keys() - RateSettings.__annotations__.keys():
        raise InvalidArgument(f"a rate has no setting {min(unknown)!r}")
    yield Call("set_rate", {"resource": resource, "rate": rate, **settings})


def rates(
    core: Core, resource: str | None = None, *, tenant: str | None = None
) -> Plan[list[Record]]:
    """Each rule of each rate, with its present level."""
    order = ["resource", "per_tenant", "tenant", "period", "unit"]
    return records(Read("rates", [("resource", "=", resource), ("tenant", "=", tenant)], order))


def suggested_parallelism(core: Core, resource: str, *, tenant: str | None = None) -> Plan[int]:
    """How many calls to start at once: the least of the requests a second, the slots and 64."""
    arguments = {"resource": resource, "tenant": tenant}
    return int((yield from scalar(Call("suggested_parallelism", arguments))))
