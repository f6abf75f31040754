"""Cases that the load meets only by chance, and that no run may go without.

Each step waits for the state that it needs, so the case arises on a machine of any speed.
A worker that stalls loses its leases and its place, so a step that this can spoil is repeated.
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from coordinator import Coordinator, LeaseLost, QueueTimeout
from tests.chaos import holding, journal, keyed, lab, limits
from tests.support.replication import ask
from tests.support.waiting import wait_until

_PATIENCE = 60.0
# Six tickets like these, at once, make some wait at the gate. Budget and memory need no help.
CROWDS = {
    "slots": ("solo", {}),
    "host_slots": ("gpu", {}),
    "tenant_limit": ("render", {"tenant": "quiet"}),
    "tenant_rate": ("mixed", {"tenant": "quiet", "cost": {"tokens": 1}}),
    "rate": ("api", {"cost": {"tokens": 200}}),
}
GATES = {*CROWDS, "budget", "memory"}
_AT_SECOND_WAIT = """
    select count(*) from coordinator.signals join coordinator.queue using (id)
    where id = %s and state = 'awaited' and signals.deadline is null and waits_for = 'signal'"""
_URGENT_WAITS = "select count(*) from coordinator.queue where resource = %s and priority = 100"
_NOT_BACKFILLED = """
    select count(*) from coordinator.history
    where id = any(%s) and token not in (select token from public.backfill)"""
_RESERVED = "select sum(reserved) from coordinator.charges where request_id = %s"
_CAUSE = "select coalesce(cause, state) from coordinator.history where id = %s and attempt = 1"


def crowd(world, gate):
    resource, options = CROWDS[gate]
    options = options | {"metadata": options.get("cost")}  # the checker reads only the views

    def hold(_):
        # The resources' leases are short, and a busy machine can cost one.
        with (
            contextlib.suppress(QueueTimeout, LeaseLost),
            co.acquire(resource, timeout=3, **options),
        ):
            time.sleep(0.3)

    with Coordinator(world.dsn, lease_ttl=_PATIENCE) as co, ThreadPoolExecutor(6) as pool:
        list(pool.map(hold, range(6)))


def guessed_cost(world):
    """The second request that states no cost is charged what the first has used."""

    def is_guessed():
        options = limits.WITHOUT_COST | {"lease_ttl": _PATIENCE, "timeout": _PATIENCE}
        with co.acquire("paid", priority=100, **options) as lease:
            lease.record_usage(usd=2)
            return ask(world.dsn, _RESERVED, lease.id)

    with Coordinator(world.dsn) as co:
        wait_until(is_guessed, _PATIENCE)


def keys_and_signals(world):
    dsn = world.dsn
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


def in_the_lab(world):
    """The lab's load begins only afterwards, so each slot is where the scene has put it."""
    first, second = limits.LAB_HOSTS
    working = "select count(distinct host) = 2 from coordinator.workers where %s = any(resources)"
    wait_until(lambda: ask(world.dsn, working, limits.LAB), _PATIENCE, interval=0.1)
    with Coordinator(world.dsn) as co:
        # The host with the free slot is due first, so even a gang of one is promised it.
        with _ticket(world, second, 1), _ticket(world, first, 2):
            args = {"seconds": 0, "at_first": _PATIENCE, "fails": True}  # one member, at first
            gang = lab.enqueue(co, args, hosts=2, weight=2, timeout=120)
            wait_until(lambda: _backfill_before(gang, co, world), _PATIENCE)
        gang.wait(timeout=_PATIENCE)
        with _ticket(world, first, 2):
            wait_until(lambda: _preempt_a_slow_saver(co, world), _PATIENCE)
    lab.flag("open").touch()


@contextlib.contextmanager
def _ticket(world, host, weight, **options):
    options |= {"weight": weight, "time_limit": 600, "lease_ttl": 600, "timeout": _PATIENCE}
    with Coordinator(world.dsn, host=host) as co, co.acquire(limits.LAB, **options) as lease:
        yield lease


def _backfill_before(gang, co, world):
    """Of two jobs behind it, only the later ends in time. Gives whether both met its promise."""
    wait_until(lambda: "is promised" in co.why(gang.id).reason, _PATIENCE, interval=0.1)
    journal.note("promised", id=gang.id, attempt=1, seconds=612)  # the watcher may miss it
    long, short = (lab.enqueue(co, {"seconds": 0}, timeout=limit) for limit in (3600, 60))
    short.wait(timeout=_PATIENCE)
    return not ask(world.dsn, _NOT_BACKFILLED, [long.id, short.id])


def _preempt_a_slow_saver(co, world):
    """The victim works on until the preemptor has had a turn in which it could start too soon.

    That is a ticket, since the victim's own worker would keep a job off its slots in any case.
    Gives whether the victim was preempted, and had not lost its lease before.
    """

    def is_noted(kind):
        return journal.noted(world.folder, [kind], id=victim.id)

    def be_urgent():
        with _ticket(world, limits.LAB_HOSTS[1], 2, priority=100) as lease:
            holding.hold(lease, 0)

    options = {"weight": 2, "timeout": 600, "stop_grace": _PATIENCE, "preemptible": True}
    victim = lab.enqueue(co, {"seconds": 600}, **options)
    wait_until(lambda: is_noted("held"), _PATIENCE, interval=0.1)
    lab.flag("saving").touch()
    with ThreadPoolExecutor(1) as pool:
        urgent = pool.submit(be_urgent)
        wait_until(lambda: urgent.done() or is_noted("stopped"), _PATIENCE, interval=0.1)
        co.recover(limits.LAB)
        if not ask(world.dsn, _URGENT_WAITS, limits.LAB):
            urgent.result()
        lab.flag("saving").unlink()
        urgent.result()
    cause = wait_until(lambda: ask(world.dsn, _CAUSE, victim.id), _PATIENCE, interval=0.1)
    victim.cancel()
    return cause == "preempted"
