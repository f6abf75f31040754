"""Declaring and controlling resources."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Unpack, get_args

from coordinator.client.core import Core
from coordinator.client.options import ResourceSettings, seconds
from coordinator.client.plans import Plan, records, scalar
from coordinator.db.jsontext import decode
from coordinator.db.operations import Call, Read
from coordinator.db.payloads import encode_arguments
from coordinator.durations import parse_seconds
from coordinator.errors import InvalidArgument, UnknownResource
from coordinator.records import Record, Resource

_DURATIONS = [
    name for name, kind in ResourceSettings.__annotations__.items() if timedelta in get_args(kind)
]


def register_resource(
    core: Core, name: str, capacity: int | None = None, **settings: Unpack[ResourceSettings]
) -> Plan[None]:
    """Create a resource, or change the settings given. `reset` names settings to clear.

    `aging` is the time in which a waiting request gains one point, or "off" for strict priority.
    """
    if unknown := settings.keys() - ResourceSettings.__annotations__.keys():
        raise InvalidArgument(f"a resource has no setting {min(unknown)!r}")
    arguments: dict[str, Any] = {"name": name, "capacity": capacity, **settings}
    aging = arguments.get("aging")
    if aging is False or aging == "off":
        if arguments.get("strict_priority") is False:
            raise InvalidArgument("aging off is strict priority, which cannot then be False")
        arguments |= {"aging": None, "strict_priority": True}
    elif aging is not None and arguments.get("strict_priority") is None:
        arguments["strict_priority"] = False
    for setting in _DURATIONS:
        if isinstance(value := arguments.get(setting), int | float | str):
            arguments[setting] = f"{_seconds(setting, value):.6f} seconds"
    yield Call("register_resource", arguments)


def _seconds(setting: str, value: float | str) -> float:
    if not isinstance(value, str):
        return seconds(setting, value)
    try:
        return parse_seconds(value)
    except ValueError as error:
        raise InvalidArgument(f"{setting}: {error}") from None


def pause(core: Core, resource: str) -> Plan[None]:
    """Admit nothing more. Requests still queue, and those that run go on."""
    yield Call("pause", {"resource": resource})


def resume(core: Core, resource: str) -> Plan[None]:
    """Make a paused or draining resource available again."""
    yield Call("resume", {"resource": resource})


def drain(core: Core, resource: str) -> Plan[None]:
    """Refuse new requests, and go on serving those that wait."""
    yield Call("drain", {"resource": resource})


def drop_resource(core: Core, resource: str) -> Plan[None]:
    """Remove a resource on which nothing waits or runs. Its history stays."""
    call = Call("drop_resource", {"resource": resource})
    try:
        yield call
    except UnknownResource:
        if not call.sent:  # else it was dropped by the call whose reply was lost
            raise


def set_host(
    core: Core,
    resource: str,
    host: str,
    capacity: int | None = None,
    *,
    tags: str | Iterable[str] | None = None,
    disabled_slots: Iterable[int] | None = None,
    declared: bool | None = None,
) -> Plan[None]:
    """Declare a host, and change the settings given. An empty list clears one.

    With no setting at all, it has the resource's `per_host` slots again. `declared=False` forgets
    all that was set for it.
    """
    settings = {
        "capacity": capacity,
        "tags": _as_list(tags),
        "disabled_slots": _as_list(disabled_slots),
        "declared": declared,
    }
    yield Call("set_host", {"resource": resource, "host": host, **settings})


def _as_list(given: object) -> list[object] | None:
    if given is None:
        return None
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def set_tenant(
    core: Core,
    resource: str,
    tenant: str,
    *,
    slot_limit: int | None = None,
    share: float | None = None,
    reset: Sequence[str] | None = None,
    declared: bool | None = None,
) -> Plan[None]:
    """Declare a tenant, with its own limit or fair share. `reset` names settings to clear.

    `declared=False` forgets the tenant, and both settings.
    """
    settings = {"slot_limit": slot_limit, "share": share, "reset": reset, "declared": declared}
    yield Call("set_tenant", {"resource": resource, "tenant": tenant, **settings})


def resource_for(core: Core, backend: str, model: str) -> Plan[str | None]:
    """The name of the resource that serves a model, if any does."""
    name: str | None = yield from scalar(Call("resource_for", {"backend": backend, "model": model}))
    return name


def resources(core: Core) -> Plan[list[Resource]]:
    """Every resource with its settings and counts, by name."""
    return [Resource(row) for row in (yield Read("resources", order_by=["name"]))]


def resource(core: Core, name: str) -> Plan[Resource]:
    """One resource with its settings and counts."""
    rows = yield Read("resources", [("name", "=", str(name))])
    if not rows:
        raise UnknownResource(f"there is no resource {name!r}")
    return Resource(rows[0])


def apply(core: Core, settings: Mapping[str, Any], *, dry_run: bool = False) -> Plan[list[Record]]:
    """Make things as declared, in the shape of `coordinator apply`'s file. Gives the changes."""
    if isinstance(schedules := settings.get("schedules"), Mapping):
        settings = {
            **settings,
            "schedules": {k: _with_encoded_args(k, v) for k, v in schedules.items()},
        }
    return records(Call("apply", {"settings": settings, "dry_run": dry_run}, timeout=600))


def _with_encoded_args(name: str, schedule: Any) -> Any:
    """With arguments that keep their order. What is malformed is left for SQL to name."""
    if not (isinstance(schedule, Mapping) and isinstance(schedule.get("args"), Mapping)):
        return schedule
    stored = encode_arguments(schedule["args"], f"the arguments of schedule {name!r}").stored
    return {**schedule, "args": decode(stored)}
