"""Declaring and controlling schedules. The database reads the cron line and fires it."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, Unpack
from uuid import uuid4

from coordinator.client.core import Core
from coordinator.client.options import TaskOptions, as_name, options_json
from coordinator.client.plans import Plan, one, scalar
from coordinator.db.operations import Call, Read
from coordinator.db.payloads import encode_arguments
from coordinator.errors import UnknownSchedule
from coordinator.records import Record


class ScheduleOptions(TaskOptions, total=False):
    """A schedule's rules, and the options of its jobs."""

    timezone: str | None
    missed: Literal["once", "skip", "all"] | None
    overlap: Literal["skip", "wait", "allow"] | None


class Schedule(Record):
    """A row of the `schedules` view."""

    __slots__ = ()

    name: str
    cron: str
    timezone: str
    task: str
    resource: str
    tenant: str | None
    missed: str
    overlap: str
    paused: bool
    next_at: datetime | None
    last_at: datetime | None
    last_id: int | None
    last_state: str | None
    runs: int
    skips: int
    skipped_at: datetime | None
    skip_reason: str | None
    args: Mapping[str, Any]
    options: Mapping[str, Any]


def set_schedule(
    core: Core,
    name: str,
    cron: str,
    task: str,
    args: Mapping[str, Any] | None = None,
    **options: Unpack[ScheduleOptions],
) -> Plan[Schedule]:
    """Create or replace a schedule, which enqueues `task` at each time of the cron line."""
    stored = encode_arguments({} if args is None else args, f"the arguments of {task!r}").stored
    yield Call(
        "set_schedule",
        {
            "name": as_name("name", name),
            "cron": as_name("cron", cron),
            "task": as_name("task", task),
            "args": stored,
            "resource": options.pop("resource", None),
            "timezone": options.pop("timezone", None),
            "missed": options.pop("missed", None),
            "overlap": options.pop("overlap", None),
            "options": options_json(options),
        },
    )
    return (yield from schedule(core, name))


def schedule(core: Core, name: str) -> Plan[Schedule]:
    """One schedule. Raises UnknownSchedule."""
    rows = yield Read("schedules", [("name", "=", as_name("name", name))])
    if not rows:
        raise UnknownSchedule(f"unknown schedule {name!r}")
    return Schedule(rows[0])


def schedules(core: Core) -> Plan[list[Schedule]]:
    """Every schedule, by name."""
    return [Schedule(row) for row in (yield Read("schedules", order_by=["name"]))]


def drop_schedule(core: Core, name: str) -> Plan[bool]:
    """Remove a schedule, and say whether there was one. Its jobs go on."""
    call = Call("drop_schedule", {"name": as_name("name", name)})
    return (yield from one(call))["status"] == "dropped" or call.sent > 1


def pause_schedule(core: Core, name: str) -> Plan[None]:
    """Stop a schedule from firing until it is resumed."""
    yield Call("pause_schedule", {"name": as_name("name", name)})


def resume_schedule(core: Core, name: str) -> Plan[None]:
    """Let a paused schedule fire again, from its next time on."""
    yield Call("resume_schedule", {"name": as_name("name", name)})


def run_schedule(core: Core, name: str) -> Plan[int]:
    """Enqueue a schedule's job now, outside its timetable."""
    arguments = {"name": as_name("name", name), "call_id": uuid4()}
    return int((yield from scalar(Call("run_schedule", arguments))))
