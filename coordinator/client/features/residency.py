"""Reading and controlling models. Asking for one is an option of `acquire` and `enqueue`."""

from collections.abc import Mapping
from typing import Any

from coordinator.client.core import Core
from coordinator.client.options import Duration, seconds
from coordinator.client.plans import Plan, one, records, scalar
from coordinator.db.operations import Call, Read
from coordinator.records import Record


def plan_residency(core: Core, input: Mapping[str, Any]) -> Plan[dict[str, Any]]:  # noqa: A002
    """What to evict, given `budget_bytes`, `residents` and a `request`. Changes nothing."""
    decision: dict[str, Any] = yield from scalar(Call("plan_residency", {"input": input}))
    return decision


def plan_model(
    core: Core,
    model: str | None = None,
    *,
    host: str | None = None,
    memory: int | str | None = None,
) -> Plan[list[Record]]:
    """What each host would evict now for a model or for plain bytes. Changes nothing."""
    size = None if memory is None else str(memory)
    return records(Call("plan_model", {"model": model, "host": host, "memory": size}))


def models(core: Core, *, host: str | None = None) -> Plan[list[Record]]:
    """Each model of each host, with its state."""
    return records(Read("models", [("host", "=", host)], order_by=["model", "host", "runtime"]))


def model_hosts(core: Core) -> Plan[list[Record]]:
    """Each host's memory, and what takes it."""
    return records(Read("model_hosts", order_by=["host"]))


def model_events(
    core: Core, *, model: str | None = None, host: str | None = None, limit: int = 100
) -> Plan[list[Record]]:
    """Loads, evictions and the like, newest first."""
    where = Read("model_events", [("model", "=", model), ("host", "=", host)], ["-id"], limit)
    return records(where)


def unload_model(core: Core, model: str, *, host: str | None = None) -> Plan[list[Record]]:
    """Have a model unloaded once its calls have ended. Gives each copy's `status`."""
    return records(Call("unload_model", {"model": model, "host": host}))


def pin_model(
    core: Core, model: str, *, host: str | None = None, pinned: bool = True
) -> Plan[list[Record]]:
    """Have a model loaded and kept, or with `pinned=False` let it go again."""
    return records(Call("pin_model", {"model": model, "host": host, "pinned": pinned}))


def extend_model(
    core: Core, model: str, keep_alive: Duration | str, *, host: str | None = None
) -> Plan[list[Record]]:
    """Set when a loaded model expires, counted from now. Negative means never."""
    if not isinstance(keep_alive, str):
        keep_alive = f"{seconds('keep_alive', keep_alive):f}"
    return records(Call("extend_model", {"model": model, "keep_alive": keep_alive, "host": host}))


def report_runtime_failure(core: Core, lease: Any, error: str | None = None) -> Plan[None]:
    """Say that the runtime of a lease or running job broke off. Call it before releasing.

    The model then takes no new calls until its host's agent has looked at it.
    """
    arguments = {"id": lease.id, "token": lease.token, "error": error}
    yield from one(Call("report_runtime_failure", arguments))
