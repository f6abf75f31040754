"""coordinator's jobs under serial keys, and beside jobs that wait for a key or a signal."""

from typing import Any

import psycopg

from benchmarks.common import Tuning, serve, settings
from benchmarks.peer_coordinator import CoordinatorPeer

# keys = over how many serial keys the measured jobs are spread: 0 for none, -1 for one each
# behind = how many other jobs wait behind one key; signals = how many wait for a signal
TUNING: Tuning = {
    "drain": {"concurrency": 2000, "keys": -1},
    "slots": {"concurrency": 8, "keys": 0, "behind": 0, "signals": 0},
}
PAGE = 10_000
KEYED = """
    SELECT count(coordinator.enqueue('job', '{"sent": 0}', %(resource)s,
        serial_key => 'order:' || n %% %(keys)s))
    FROM generate_series(%(first)s::integer, %(last)s::integer) n
"""
SUSPEND = """
    SELECT seen FROM exchange('suspender', want => 500, seen => %s, finished => (
        SELECT coalesce(jsonb_agg(
            jsonb_build_object('id', id, 'token', token, 'state', 'suspended')), '[]')
        FROM leases, wait_for_signal(id, token, 'approval', '1 day') WHERE task = 'other'))
"""


def add_others(conn: psycopg.Connection[Any], count: int, options: str) -> None:
    query = """SELECT enqueue_many(
        'other', to_jsonb(array_fill('{}'::jsonb, array[%s])), 'slots', options => %s)"""
    for done in range(0, count, PAGE):
        conn.execute(query, [min(PAGE, count - done), options])


def add_line(conn: psycopg.Connection[Any], count: int) -> None:
    """The key's holder is not due for a day."""
    add_others(conn, 1, '{"serial_key": "hot", "delay": "1d"}')
    add_others(conn, count, '{"serial_key": "hot"}')


def add_suspended(conn: psycopg.Connection[Any], count: int) -> None:
    [(capacity,)] = conn.execute("SELECT capacity FROM resources WHERE name = 'slots'")
    conn.execute("SELECT register_resource('slots', unlimited => true)")
    conn.execute("""SELECT register_worker('suspender', '{slots}', '{"other": {}}')""")
    add_others(conn, count, "{}")
    seen = 0
    while conn.execute("SELECT delayed < %s FROM totals", [count]).fetchone() == (True,):
        [(seen,)] = conn.execute(SUSPEND, [seen])
    conn.execute(
        "SELECT unregister_worker('suspender'), register_resource('slots', %s)", [capacity]
    )


class KeysPeer(CoordinatorPeer):
    tuning = TUNING
    unfinished = "SELECT queued + delayed + busy > 0 FROM coordinator.totals"
    enqueued = 0

    async def install(self) -> None:
        await super().install()
        with psycopg.connect(settings().dsn, autocommit=True) as conn:
            conn.execute("SET search_path = coordinator")
            for name, add in (("signals", add_suspended), ("behind", add_line)):
                if count := self.options.get(name):
                    add(conn, max(round(count * settings().scale), 1))

    async def enqueue_many(self, count: int) -> None:
        if not (keys := int(self.options["keys"])):
            await super().enqueue_many(count)
            return
        page = {"first": self.enqueued + 1, "last": self.enqueued + count}
        self.enqueued += count
        with psycopg.connect(settings().dsn, autocommit=True) as conn:
            conn.execute(KEYED, page | {"resource": self.resource, "keys": keys % 2**31})


if __name__ == "__main__":
    serve(KeysPeer())
