"""History from a cursor."""

from datetime import datetime, timedelta

from coordinator.client.bulk import Names
from coordinator.client.core import Core
from coordinator.client.plans import Emit, Stream, sleep
from coordinator.client.reports import as_list, moment
from coordinator.db.operations import Call, Row
from coordinator.db.transport import READ_TIMEOUT
from coordinator.records import FeedPage, HistoryEntry

_POLL_SECONDS = 0.5


def feed(
    core: Core,
    cursor: str | None = None,
    *,
    since: datetime | timedelta | None = None,
    follow: bool = False,
    page_size: int = 1000,
    resource: Names = None,
    tenant: Names = None,
    task: Names = None,
) -> Stream[FeedPage]:
    """Iterate over pages of ended attempts, with none missed or repeated.

    It starts after `cursor`, or at `since`, or at the oldest. It stops at the present, or with
    `follow` waits for more. Save every page's cursor: one without attempts has moved too.
    """
    start = moment(since)
    filters = {"resources": as_list(resource), "tenants": as_list(tenant), "tasks": as_list(task)}
    while True:
        arguments = {"cursor": cursor, "since": start, "page_size": page_size, **filters}
        page = page_of((yield Call("feed", arguments, timeout=READ_TIMEOUT)))
        if page.cursor != cursor:
            yield Emit(page)
        cursor, start = page.cursor, None
        if not page.more:
            if not follow:
                return
            yield sleep(_POLL_SECONDS)


def page_of(rows: list[Row]) -> FeedPage:
    *attempts, end = rows
    for row in attempts:
        del row["cursor"], row["more"]
    return FeedPage(attempts=[*map(HistoryEntry, attempts)], cursor=end["cursor"], more=end["more"])
