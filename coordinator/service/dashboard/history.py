"""Searching history, whose only order is time. No read looks at more than a set number of rows."""

from datetime import datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, BaseModel, Field

from coordinator.db.operations import Filter, Read
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard.rendering import Page, link

router = APIRouter()

PAGE = 50
SCAN_LIMITS = (2_000, 20_000, 200_000)
"""How many attempts a search looks through: further, while its page is not full."""

_COLUMNS = ("id", "attempt", "resource", "task", "tenant", "host", "state", "cause", "final")
_MICROSECOND = timedelta(microseconds=1)


class Search(BaseModel):
    resource: str | None = None
    task: str | None = None
    tenant: str | None = None
    host: str | None = None
    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"] | None = None
    error: str | None = Field(None, max_length=200)
    until: AwareDatetime | None = None
    from_id: int | None = Field(None, ge=0, lt=2**63)
    """Among those that ended at exactly `until`, where to go on."""


async def nth_latest_end(
    db: Queries, rows: int, since: datetime | None = None, until: datetime | None = None
) -> datetime | None:
    """When the attempt that is `rows` from the latest ended. None if there are not so many."""
    where: list[Filter] = [("finished_at", ">=", since), ("finished_at", "<=", until)]
    found = await db.run(Read("history", where, ["-finished_at"], 1, rows, ["finished_at"]))
    return found[0]["finished_at"] if found else None


@router.get("/dashboard/pages/history")
async def history(page: Page, db: Reports, search: Annotated[Search, Query()]) -> Response:
    asked = search.model_dump(exclude={"until", "from_id"})
    where: list[Filter] = [(name, "=", value) for name, value in asked.items() if name != "error"]
    where += [("error", "ilike", _containing(search.error)), ("finished_at", "<=", search.until)]
    start = [search.until, search.from_id] if search.until and search.from_id else []
    columns = (*_COLUMNS, "finished_at", "waited", "ran", "error", "hosts", "gang", "rank")
    for limit in SCAN_LIMITS if any(asked.values()) else (PAGE, *SCAN_LIMITS):
        since = await nth_latest_end(db, limit, until=search.until)
        bounded = [*where, ("finished_at", ">=", since)]
        order = ["-finished_at", "-id"]
        rows = await db.run(Read("history", bounded, order, PAGE + 1, 0, columns, start))
        if since is None or len(rows) > PAGE:
            break
    older = None
    if len(rows) > PAGE:
        after = rows.pop()
        older = link(
            "history", **asked, until=after["finished_at"].isoformat(), from_id=after["id"]
        )
        since = None
    elif since:
        older = link("history", **asked, until=(since - _MICROSECOND).isoformat())
    filtered = any(asked.values()) or search.until is not None
    return page("history", search=search, rows=rows, older=older, since=since, filtered=filtered)


def _containing(text: str | None) -> str | None:
    if not text:
        return None
    return "%" + text.replace("\\", r"\\").replace("%", r"\%").replace("_", r"\_") + "%"
