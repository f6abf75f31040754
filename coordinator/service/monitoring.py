"""The figures that the dashboard and the metrics share."""

import asyncio
from collections import Counter

from coordinator.db.operations import Call, Filter, Row
from coordinator.errors import CoordinatorError
from coordinator.service.backend import Backend, Queries
from coordinator.service.errors import ApiError
from coordinator.service.outages import outages

_SAMPLE_EVERY = 4.0  # the database keeps one sample for each 10 seconds, and none may be missed
LIVE_RUNNERS = ("starting", "running", "stopping")
NOT_TREE_BUDGET: Filter = ("root_id", "= or null", 0)


async def resources_with_vitals(db: Queries, name: str | None = None) -> list[Row]:
    """Rows of `resources` and `vitals`, with `slots`: the capacity of all hosts together."""
    rows = await db.read("resources", "name", name=name)
    vitals = {row["resource"]: row for row in await db.run(Call("vitals"))}
    on_hosts: Counter[str] = Counter()
    if any(row["per_host"] for row in rows):
        for host in await db.read("hosts", resource=name):
            on_hosts[host["resource"]] += usable_slots(host)
    for row in rows:
        row["slots"] = min(filter(None, (row["capacity"], on_hosts[row["name"]])), default=None)
    return [row | vitals[row["name"]] for row in rows if row["name"] in vitals]


def usable_slots(host: Row) -> int:
    return int(host["capacity"] - sum(slot < host["capacity"] for slot in host["disabled_slots"]))


async def find_resource(db: Queries, name: str) -> Row:
    if rows := await resources_with_vitals(db, name):
        return rows[0]
    raise ApiError(404, "not-found", f"There is no resource {name[:255]!r}.")


async def record_load(db: Backend) -> None:
    """Gives the dashboard's charts their points, and notices when an outage is over."""
    while True:
        try:
            await db.value("record_load")
        except CoordinatorError as error:
            outages.failed("recording the load", error)
        else:
            outages.succeeded()
        await asyncio.sleep(_SAMPLE_EVERY)
