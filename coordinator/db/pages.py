"""Answers that are bounded in bytes.

An operation with `max_bytes` gets rows until they hold that much, and always at least one. The
database measures them, so what does not fit never leaves it.
"""

from coordinator.db.operations import Row

PAGE_BYTES = 8 << 20

FULL_COLUMN = "_page_is_full"


def bounded(query: bytes, max_bytes: int) -> bytes:
    # A condition on a running count, unlike one on a sum, lets PostgreSQL 15 stop the scan.
    return b"""select (r).*, _end >= %(max)d as %(full)b from (
        select r, _end, count(*) filter (where _end - _size >= %(max)d) over so_far as _beyond
        from (
            select r, _size, sum(_size) over (rows unbounded preceding) as _end
            from (select r, octet_length(r::text) as _size from (%(query)b) r offset 0) sized
        ) summed
        window so_far as (rows unbounded preceding)) counted
    where _beyond < 1""" % {b"query": query, b"max": max_bytes, b"full": FULL_COLUMN.encode()}


def pop_has_more(rows: list[Row]) -> bool:
    """Whether more rows may follow these. It removes FULL_COLUMN from them, so ask once."""
    marks = [row.pop(FULL_COLUMN) for row in rows]
    return any(marks)
