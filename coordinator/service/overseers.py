"""What the dashboard and the metrics share: who may look, and which rows are worth a look."""

from collections import Counter
from typing import Annotated

from fastapi import Depends, Request

from coordinator.db.operations import Call, Filter, Row
from coordinator.service.auth import Allow, Principal
from coordinator.service.backend import Backend
from coordinator.service.errors import ApiError

LIVE_RUNNERS = ("starting", "running", "stopping")
NOT_OF_A_TREE: Filter = ("root_id", "= or null", 0)


class _AllowInstallation(Allow):
    async def __call__(self, request: Request) -> Principal:
        principal = await super().__call__(request)
        if principal.workspace is not None:
            why = "this shows every tenant, so it takes an operator token without a workspace"
            raise ApiError(403, "forbidden", why)
        return principal


Observer = Annotated[Principal, Depends(_AllowInstallation("operator"))]


async def resources_with_vitals(db: Backend, name: str | None = None) -> list[Row]:
    """Rows of `resources` and `vitals`, with `slots`: the capacity of all hosts together."""
    rows = await db.read("resources", "name", name=name)
    vitals = {row["resource"]: row for row in await db.run(Call("vitals"))}
    on_hosts: Counter[str] = Counter()
    if any(row["per_host"] for row in rows):
        for host in await db.read("hosts", resource=name):
            on_hosts[host["resource"]] += host["capacity"]
    for row in rows:
        row["slots"] = min(filter(None, (row["capacity"], on_hosts[row["name"]])), default=None)
    return [row | vitals[row["name"]] for row in rows if row["name"] in vitals]


async def find_resource(db: Backend, name: str) -> Row:
    if rows := await resources_with_vitals(db, name):
        return rows[0]
    raise ApiError(404, "not-found", f"There is no resource {name[:255]!r}.")
