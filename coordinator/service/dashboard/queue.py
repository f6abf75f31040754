"""The page of what waits."""

from collections import Counter
from functools import partial

from fastapi import APIRouter, Request, Response

from coordinator.db.operations import Call, Filter, Read, Row
from coordinator.db.schema.views import view_columns
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard.filters import Form, filtered_page
from coordinator.service.dashboard.pages import read_list
from coordinator.service.dashboard.rendering import Page
from coordinator.service.monitoring import find_resource

router = APIRouter()

_RESOURCES = 10
_SCHEDULE_COLUMNS = [
    name for name in view_columns()["schedules"] if name not in ("args", "options")
]


@router.get("/dashboard/pages/queue")
async def queue(request: Request, page: Page, db: Reports) -> Response:
    return await filtered_page(request, page, "queue", Form, partial(_find, db))


async def _find(db: Queries, search: Form) -> dict[str, object]:
    where: list[Filter] = [("task", "=", search.task), ("tenant", "=", search.tenant)]
    if search.resource is not None:
        found = [await find_resource(db, search.resource)]
    else:
        found = [row for row in await db.read("resources") if row["queued"] + row["delayed"]]
        found.sort(key=lambda row: -row["queued"])
        if search.task or search.tenant:
            found = await _with_matches(db, found, where)
    shown = sorted(found[:_RESOURCES], key=lambda row: row["name"])
    limit = 100 if len(shown) == 1 else 15
    for row in shown:
        asked = search.model_dump() | {"resource": row["name"], "max_rows": limit}
        for part in ("queued", "delayed"):
            head = Call("queue_head", asked | {"delayed": part == "delayed"})
            row[f"{part}_rows"] = await db.run(head) if row[part] else []
    where.append(("resource", "=", search.resource))
    return {
        "search": search,
        "resources": [row for row in shown if row["queued_rows"] or row["delayed_rows"]],
        "left_out": [row["name"] for row in found[_RESOURCES:]],
        "limit": limit,
        "schedules": await read_list(db, "schedules", where, "name", columns=_SCHEDULE_COLUMNS),
    }


async def _with_matches(db: Queries, resources: list[Row], where: list[Filter]) -> list[Row]:
    """Most matches first. It stops looking for delayed ones once there are more than a page has."""
    matches: Counter[str] = Counter()
    for row in await db.run(Read("backlog", where, columns=("resource", "queued"))):
        matches[row["resource"]] += row["queued"]
    while len(matches) <= _RESOURCES and (
        others := [
            row["name"] for row in resources if row["delayed"] and row["name"] not in matches
        ]
    ):
        delayed: list[Filter] = [*where, ("resource", "in", others), ("waits_for", ">", "")]
        if not (rows := await db.run(Read("waiting", delayed, limit=200, columns=["resource"]))):
            break
        matches |= Counter({row["resource"] for row in rows})
    found = [row for row in resources if row["name"] in matches]
    return sorted(found, key=lambda row: -matches[row["name"]])
