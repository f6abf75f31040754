"""Reading for somebody who may see less than the database role that does it."""

from contextvars import ContextVar

hiding_payloads: ContextVar[bool] = ContextVar("coordinator_hiding_payloads", default=False)
"""In this context, views and `why` answer as they would a plain reader."""


def as_plain_reader(query: bytes) -> bytes:
    # A condition that depends on no row is evaluated first, and `offset` keeps the query below it.
    setting = b"pg_catalog.set_config('coordinator.payloads', 'hidden', true)"
    return b"select * from (%b offset 0) r where (select %b) is not null" % (
        b"select * from (%b) q" % query,
        setting,
    )
