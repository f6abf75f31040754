"""Cases that the load meets only by chance, and that no run may go without.

Each step waits for the state that it needs, so the case arises on a machine of any speed.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from coordinator import Coordinator, QueueTimeout
from tests.chaos import journal, keyed, limits
from tests.support.replication import ask
from tests.support.waiting import wait_until

_PATIENCE = 60.0
# Six tickets like these, at once, make some wait at the gate. Budget and memory need no help.
CROWDS = {
    "slots": ("solo", {}),
    "host_slots": ("gpu", {"host": "worker-2"}),
    "tenant_limit": ("render", {"tenant": "quiet"}),
    "tenant_rate": ("mixed", {"tenant": "quiet", "cost": {"tokens": 1}}),
    "rate": ("api", {"cost": {"tokens": 200}}),
}
GATES = {*CROWDS, "budget", "memory"}
_AT_SECOND_WAIT = """
    select count(*) from coordinator.signals join coordinator.queue using (id)
    where id = %s and state = 'awaited' and signals.deadline is null and waits_for = 'signal'"""


def crowd(dsn, gate):
    resource, options = CROWDS[gate]
    options = options | {"metadata": options.get("cost")}  # the checker reads only the views

    def hold(_):
        with contextlib.suppress(QueueTimeout), co.acquire(resource, timeout=3, **options):
            time.sleep(0.3)

    with Coordinator(dsn, lease_ttl=_PATIENCE) as co, ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(6)))


def keys_and_signals(dsn):
    with Coordinator(dsn) as co, psycopg.connect(dsn, autocommit=True) as conn:
        conn.execute("set idle_in_transaction_session_timeout = 0")
        keyed.enqueue(co, "risk", {"seconds": 0, "fails": True})
        _commit_after_the_run(co, conn)
        _line_up_behind_a_listener(co, conn, dsn)


def _commit_after_the_run(co, conn):
    """Of two enqueues merged into a job, one starts it, and one commits when it has ended."""

    def index(key, **options):
        args = {"key": key, "document": "scene"}
        return co.enqueue("index", args, resource=limits.KEYED, unique_key="scene", **options)

    job = index("scene-first", delay=3600)
    with conn.transaction():
        index("scene-late", conn=conn)
        conn.execute("insert into edit values ('scene', 'scene-late', %s)", [job.id])
        index("scene-now")
        job.wait(timeout=_PATIENCE)


def _line_up_behind_a_listener(co, conn, dsn):
    """Its first wait times out. Urgent jobs line up during its second, and then signals come."""
    job = keyed.enqueue(co, "listen", {"timeout": 0.05, "first": "succeed"}, serial_key="scene")
    wait_until(lambda: ask(dsn, _AT_SECOND_WAIT, job.id), _PATIENCE, interval=0.1)
    for _ in range(2):
        keyed.enqueue(co, "work", {}, serial_key="scene", priority=100)
    with conn.transaction(force_rollback=True):
        co.signal(job, "go", {"key": "scene-undone", "last": False}, conn=conn)
    journal.note("signal_rolled_back", id=job.id, key="scene-undone")
    for key, last in [("scene-twice", False), ("scene-twice", False), ("scene-last", True)]:
        co.signal(job, "go", {"key": key, "last": last})
        journal.note("signalled", id=job.id, key=key)
