"""Reading a tree of jobs, and listing and draining releases."""

from collections.abc import Mapping
from datetime import datetime

from coordinator.client.core import Core
from coordinator.client.options import as_name
from coordinator.client.plans import Plan
from coordinator.db.jsontext import encode
from coordinator.db.operations import Call, Read
from coordinator.db.transport import READ_TIMEOUT
from coordinator.records import Record

_ALL = 2**31 - 1


class TreeNode(Record):
    """One job of a tree."""

    __slots__ = ()

    job: int
    parent: int | None
    root: int
    depth: int
    key: str | None
    index: int | None
    task: str | None
    resource: str | None
    state: str
    attempt: int | None
    error: str | None
    release: str | None
    children: int
    depends_on: list[int] | None


class Release(Record):
    """A release's workers and unfinished jobs."""

    __slots__ = ()

    release: str
    draining: bool
    workers: int
    running: int
    queued: int
    parked: int
    oldest_enqueued_at: datetime | None
    retirable: bool


def tree(core: Core, id: int, *, max_children: int | None = 1000) -> Plan[list[TreeNode]]:
    """A job and its descendants, each parent before its first `max_children` children."""
    arguments = {"id": id, "max_children": _ALL if max_children is None else max_children}
    return [TreeNode(row) for row in (yield Call("tree", arguments, timeout=READ_TIMEOUT))]


def set_tree_budget(core: Core, id: int, limits: Mapping[str, float | None]) -> Plan[None]:
    """Change some limits of a root job's budget. None lifts one."""
    yield Call("set_tree_budget", {"id": id, "limits": encode(limits, "the limits")})


def releases(core: Core) -> Plan[list[Release]]:
    """Each release that has a live worker or an unfinished job, or is draining."""
    return [Release(row) for row in (yield Read("releases", order_by=["release"]))]


def drain_release(core: Core, release: str, *, draining: bool = True) -> Plan[None]:
    """Have a release's workers take only the jobs pinned to it, so that it can be retired."""
    yield Call("drain_release", {"release": as_name("release", release), "draining": draining})
