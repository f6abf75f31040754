"""Locks: tickets with a serial key, on a resource that the database makes for them."""

from typing import Any, TypedDict, cast

from coordinator.client import tickets
from coordinator.client.core import Core
from coordinator.client.options import Duration, TicketOptions, as_name
from coordinator.client.plans import Plan
from coordinator.client.tickets import BaseTicket, L
from coordinator.errors import InvalidArgument, QueueTimeout

LOCKS = "coordinator:locks"


class LockOptions(TypedDict, total=False):
    tenant: str | None
    """Each tenant has its own locks."""
    lease_ttl: Duration | None
    metadata: dict[str, Any] | None


def lock(
    core: Core, kind: type[BaseTicket[L]], name: str, timeout: Duration | None, options: LockOptions
) -> Plan[L]:
    if unknown := options.keys() - LockOptions.__optional_keys__:
        raise InvalidArgument(f"a lock has no option {min(unknown)!r}")
    keyed = cast(TicketOptions, {**options, "serial_key": as_name("a lock's name", name)})
    try:
        return (yield from tickets.acquire(core, kind, LOCKS, timeout, keyed))
    except QueueTimeout as error:
        error.args = (f"the lock {name!r} was not free within {error.waited:.3g} s",)
        raise
    except InvalidArgument as error:
        error.args = (str(error).replace("serial_key", "a lock's name", 1),)
        raise
