"""Cancelling, retrying and updating by filter."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack

from coordinator.client.core import Core
from coordinator.client.options import Changes, options_json
from coordinator.client.plans import Plan, one
from coordinator.db.jsontext import Json
from coordinator.db.operations import Call

Names = str | Sequence[str] | None


class RequestFilter(TypedDict, total=False):
    """A request must meet all that are given. A list allows any of its names."""

    resource: Names
    task: Names
    tenant: Names
    agent: Names
    mission: Names
    assignment: Names
    execution: Names
    batch: Names
    state: Names
    cause: Names
    metadata: Mapping[str, Any] | None
    since: datetime | str | None
    until: datetime | str | None
    all: bool | None


class FilteredChanges(RequestFilter, Changes):
    """Which requests to update, and how."""


def cancel_where(core: Core, *, dry_run: bool = False, **where: Unpack[RequestFilter]) -> Plan[int]:
    """Cancel the waiting and running requests that match, and return how many there were."""
    return _change("cancel_where", where, dry_run)


def retry_where(core: Core, *, dry_run: bool = False, **where: Unpack[RequestFilter]) -> Plan[int]:
    """Run again the failed and interrupted jobs that match, and return how many there were."""
    return _change("retry_where", where, dry_run)


def update_where(
    core: Core, *, dry_run: bool = False, **given: Unpack[FilteredChanges]
) -> Plan[int]:
    """Change the waiting requests that match as `update` does, and return how many there were."""
    changes = {name: value for name, value in given.items() if name in Changes.__annotations__}
    where = {name: value for name, value in given.items() if name not in changes}
    return _change("update_where", where, dry_run, changes=options_json(changes))


def _change(function: str, where: Mapping[str, Any], dry_run: bool, **more: Any) -> Plan[int]:
    arguments = {"filter": options_json(where) or Json("{}"), "dry_run": dry_run, **more}
    changed, from_id = 0, None
    while True:
        page = yield from one(Call(function, arguments | {"from_id": from_id}, timeout=120))
        changed += page["changed"]
        if (from_id := page["next_id"]) is None:
            return int(changed)
