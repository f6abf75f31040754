"""Finding the primary among the hosts of a DSN.

libpq takes the first host that answers, even a standby, and tries one after another, so that one
which has vanished costs each new connection a whole `connect_timeout`.
"""

import os
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import NamedTuple

import psycopg

from coordinator.db.postgres.connection import SETUP_TIMEOUT, Connection, open_connection
from coordinator.db.postgres.failover import FailoverWatch, Settings, Timeline, timeline_of
from coordinator.db.waiting import abandon, start_thread

_PER_HOST_KEYS = ("host", "hostaddr", "port")
_HEAD_START = 0.25  # seconds that one host has before the next is tried beside it


class _Accepted(NamedTuple):
    host: Settings
    connection: Connection
    timeline: Timeline | None


def connect(settings: Settings, failover: FailoverWatch) -> Connection:
    addresses = _split(settings)
    wanted = settings.get("target_session_attrs") or os.getenv("PGTARGETSESSIONATTRS", "read-write")
    if len(addresses) < 2 or wanted not in ("read-write", "primary"):
        return open_connection(settings)
    hosts = [settings | address | {"target_session_attrs": wanted} for address in addresses]
    host, connection, timeline = _first_to_accept(sorted(hosts, key=failover.was_replaced))
    if timeline:
        failover.follow(connection, host, timeline, [other for other in hosts if other != host])
    return connection


def _split(settings: Settings) -> list[dict[str, str]]:
    """Each host's own settings. Lists that do not match are left for libpq to complain of."""
    lists = {key: str(settings[key]).split(",") for key in _PER_HOST_KEYS if settings.get(key)}
    if len(lists.get("port", ())) == 1:
        del lists["port"]
    if len({len(values) for values in lists.values()}) != 1:
        return []
    return [dict(zip(lists, host, strict=True)) for host in zip(*lists.values(), strict=True)]


def _first_to_accept(hosts: list[Settings]) -> _Accepted:
    """While a host is yet to answer, those that refused are asked again: one may be promoted."""
    trying: dict[Future[_Accepted], int] = {}
    refusals: dict[int, BaseException] = {}
    next_try = dict.fromkeys(range(len(hosts)), 0.0)
    try:
        while len(refusals) < len(hosts):
            due = min(next_try, key=next_try.__getitem__, default=None)
            if due is not None and next_try[due] <= time.monotonic():
                del next_try[due]
                trying[start_thread(partial(_try, hosts[due]))] = due
            for future in wait(trying, _HEAD_START, FIRST_COMPLETED).done:
                number = trying.pop(future)
                if (error := future.exception()) is None:
                    return future.result()
                refusals[number], next_try[number] = error, time.monotonic() + _HEAD_START
    finally:
        for future in trying:
            abandon(future, lambda late: late.connection.close())
    reasons = (str(refusals[number]).partition("\n")[0] for number in sorted(refusals))
    raise psycopg.OperationalError(
        "; ".join(reason.removeprefix("connection failed: ") for reason in reasons)
    )


def _try(host: Settings) -> _Accepted:
    connection = open_connection(host)
    return _Accepted(host, connection, timeline_of(connection, SETUP_TIMEOUT))
