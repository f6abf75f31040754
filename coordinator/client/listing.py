"""Listing requests a page at a time, while they come and go.

Pages by offset would skip a row for each request that left meanwhile. So a list that does not fit
in one page is fixed as a list of ids first, and holds each request that stayed exactly once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from coordinator.client.plans import Emit, Plan, Stream
from coordinator.db.operations import Read, Row
from coordinator.db.pages import PAGE_BYTES, pop_has_more
from coordinator.db.schema.views import view_columns

T = TypeVar("T")

_ROWS = 20_000
_KEYS = 100_000
# `queue` reads all of its rows to number them, so these come from `waiting`, which reads by id.
_LARGE = {"queue": ("waiting", ("args", "metadata")), "leases": ("leases", ("args", "metadata"))}


def requests(read: Read, entry: Callable[[Row], T]) -> Stream[T]:
    """The rows of `queue` or `leases`, which `read` orders by resource, a place, and id."""
    limit = _ROWS if read.limit is None else min(read.limit, _ROWS)
    rows = yield replace(read, limit=limit, max_bytes=PAGE_BYTES)
    if not pop_has_more(rows) and (len(rows) < limit or limit == read.limit):
        for row in rows:
            yield Emit(entry(row))
        return
    ids = yield from _ids(read)
    columns = view_columns()[read.view]
    source, large = _LARGE[read.view]
    small = [column for column in columns if column not in large]
    wanted = 100
    for start in range(0, len(ids), _ROWS):
        page = ids[start : start + _ROWS]
        found = yield from _by_id(read.view, small, page)
        page = [id for id in page if id in found]
        while page:
            asked, page = page[:wanted], page[wanted:]
            rows = yield Read(
                source, [("id", "in", asked)], columns=("id", *large), max_bytes=PAGE_BYTES
            )
            if pop_has_more(rows) and len(rows) < len(asked):  # and not in our order: ask for fewer
                page, wanted = asked + page, max(min(len(rows), len(asked) // 2), 1)
                continue
            rest = {row["id"]: row for row in rows}
            for id in filter(rest.__contains__, asked):
                whole = found.pop(id) | rest[id]
                yield Emit(entry({column: whole[column] for column in columns}))
            wanted += wanted // 4 + 1


def _ids(read: Read) -> Plan[list[int]]:
    if read.limit is not None and read.limit <= _KEYS:
        return [row["id"] for row in (yield replace(read, columns=["id"]))]
    resource, place, _ = read.order_by
    keys: list[tuple[str, float, int]] = []
    start: list[int] = []
    while True:
        rows = yield Read(read.view, read.where, ["id"], _KEYS, 0, read.order_by, start)
        keys += [
            (row[resource], math.inf if row[place] is None else row[place], row["id"])
            for row in rows
        ]
        if len(rows) < _KEYS:
            return [id for _, _, id in sorted(keys)[: read.limit]]
        start = [rows[-1]["id"] + 1]


def _by_id(view: str, columns: Sequence[str], ids: list[int]) -> Plan[dict[int, Row]]:
    found: dict[int, Row] = {}
    start: list[int] = []
    while True:
        rows = yield Read(view, [("id", "in", ids)], ["id"], None, 0, columns, start, PAGE_BYTES)
        cut = pop_has_more(rows)
        found |= {row["id"]: row for row in rows}
        if not cut:
            return found
        start = [rows[-1]["id"] + 1]
