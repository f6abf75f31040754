"""Who used what, and what it cost."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from coordinator.client.bulk import Names
from coordinator.client.core import Core
from coordinator.client.plans import Plan, records
from coordinator.client.reports import as_list, moment
from coordinator.db.operations import Call
from coordinator.db.transport import READ_TIMEOUT
from coordinator.records import Record

Grouping = Literal["tenant", "task", "user", "resource"]
Period = Literal["hour", "day", "week", "month"]


def usage(
    core: Core,
    by: Grouping | Sequence[Grouping] = "tenant",
    *,
    since: datetime | timedelta | None = None,
    until: datetime | timedelta | None = None,
    per: Period | None = None,
    time_zone: str | None = None,
    resource: Names = None,
    tenant: Names = None,
    task: Names = None,
    user: Names = None,
) -> Plan[list[Record]]:
    """Slot time, waits, tokens and money, running work included. Resources are never added up.

    `since` and `until` are moments, or timedeltas before now; by default, the last 7 days.
    `per` splits the window into periods, which start as in `time_zone`, by default UTC.
    """
    arguments = {
        "since": moment(since),
        "until": moment(until),
        "group_by": as_list(by),
        "per": per,
        "time_zone": time_zone,
        "resources": as_list(resource),
        "tenants": as_list(tenant),
        "tasks": as_list(task),
        "users": as_list(user),
    }
    return records(Call("usage", arguments, timeout=READ_TIMEOUT))
