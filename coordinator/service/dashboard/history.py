"""Searching history, whose only order is time. No read looks at more than a set number of rows."""

from datetime import datetime, timedelta
from functools import partial
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import AwareDatetime, Field

from coordinator import work_names
from coordinator.db.operations import Filter, Read
from coordinator.service.backend import Queries, Reports
from coordinator.service.dashboard import retries
from coordinator.service.dashboard.filters import Form, filtered_page
from coordinator.service.dashboard.rendering import Page, link

router = APIRouter()

PAGE = 50
SCAN_LIMITS = (2_000, 20_000, 200_000)
"""How many attempts a search looks through: further, while its page is not full."""

_COLUMNS = sorted(
    {"tenant", "cause", "finished_at", "waited", "ran", "error", "hosts", "rank"}
    | {*retries.COLUMNS, *work_names.COLUMNS}
)
_MICROSECOND = timedelta(microseconds=1)


class Search(Form):
    host: str | None = None
    state: Literal["completed", "failed", "cancelled", "interrupted", "suspended"] | None = None
    command: str | None = Field(None, max_length=200)
    error: str | None = Field(None, max_length=200)
    until: AwareDatetime | None = None
    from_id: int | None = Field(None, ge=0, lt=2**63)
    """Among those that ended at exactly `until`, where to go on."""
    top: AwareDatetime | None = None
    """When the first row on the screen ended. A refresh sends it, so that the rows stay put."""


async def nth_latest_end(
    db: Queries, rows: int, since: datetime | None = None, until: datetime | None = None
) -> datetime | None:
    """When the attempt that is `rows` from the latest ended. None if there are not so many."""
    where: list[Filter] = [("finished_at", ">=", since), ("finished_at", "<=", until)]
    found = await db.run(Read("history", where, ["-finished_at"], 1, rows, ["finished_at"]))
    return found[0]["finished_at"] if found else None


@router.get("/dashboard/pages/history")
async def history(request: Request, page: Page, db: Reports) -> Response:
    return await filtered_page(request, page, "history", Search, partial(_find, db))


async def _find(db: Queries, search: Search) -> dict[str, object]:
    asked = search.model_dump(exclude={"until", "from_id", "top"})
    where: list[Filter] = [
        (name, "ilike", _containing(value)) if name in ("command", "error") else (name, "=", value)
        for name, value in asked.items()
    ]
    until = search.until or search.top
    start = [search.until, search.from_id] if search.until and search.from_id else []
    for limit in SCAN_LIMITS if any(asked.values()) else (PAGE, *SCAN_LIMITS):
        since = await nth_latest_end(db, limit, until=until)
        bounded: list[Filter] = [*where, ("finished_at", ">=", since), ("finished_at", "<=", until)]
        order = ["-finished_at", "-id"]
        rows = await db.run(Read("history", bounded, order, PAGE + 1, 0, _COLUMNS, start))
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
    await retries.mark_retries(db, rows)
    top = None if search.until or not rows else rows[0]["finished_at"]
    return {
        "search": search,
        "rows": rows,
        "older": older,
        "since": since,
        "filtered": any(asked.values()) or search.until is not None,
        "again": top and link("history", **asked, top=top.isoformat()),
        "newer": search.top
        and await _may_have_newer(db, where, search.top)
        and link("history", **asked),
    }


async def _may_have_newer(db: Queries, where: list[Filter], top: datetime) -> bool:
    if await nth_latest_end(db, SCAN_LIMITS[1], top):
        return True  # too many to look through at each refresh
    return bool(
        await db.run(Read("history", [*where, ("finished_at", ">", top)], limit=1, columns=["id"]))
    )


def _containing(text: str | None) -> str | None:
    if not text:
        return None
    return "%" + text.replace("\\", r"\\").replace("%", r"\%").replace("_", r"\_") + "%"
