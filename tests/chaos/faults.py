"""The faults. Each does its harm, waits, and undoes it."""

import contextlib
import signal
import threading
import time

import psycopg
from psycopg.types.json import Jsonb

from tests.chaos import journal, limits
from tests.support.replication import APPLICATION, ask

REPLIES = ["exchange", "exchange", "acquire", "release", "enqueue", "enqueue_many", "renew_many"]
REPLIES += ["acquire_inference", "sync_model_host", "poll_tickets", "record_steps"]
REPLIES += ["exchange_tickets"]


struck = []
_beside_successor, _in_lab = threading.Lock(), threading.Lock()


def _struck(fault, **facts):
    struck.append(fault)
    journal.note("fault", fault=fault, **facts)


@contextlib.contextmanager
def _victim(world, rng):
    names = rng.sample(list(world.actors), len(world.actors))
    actor = next(a for name in names if (a := world.actors[name]).afflicted.acquire(blocking=False))
    try:
        yield actor
    finally:
        actor.afflicted.release()


def kill(world, rng):
    with _victim(world, rng) as actor:
        _struck("kill", process=actor.name)
        actor.kill()
        time.sleep(rng.uniform(0, 1))


def freeze(world, rng):
    seconds = rng.uniform(0.1, 2.5) * limits.LEASE_TTL
    with _victim(world, rng) as actor:
        _struck("freeze", process=actor.name, seconds=round(seconds, 2))
        actor.signal(signal.SIGSTOP)
        time.sleep(seconds)
        actor.signal(signal.SIGCONT)


def _running_job(world, rng):
    """Start a slow job on the one slot of `solo`, so that a successor has the same counter.

    Gives its id, its token and its worker, once it has read the counter.
    """
    id = ask(
        world.dsn,
        "select coordinator.enqueue('work', jsonb_build_object('key', %s::text, 'seconds', 1.5),"
        " resource => 'solo', priority => 100)",
        f"harness-{rng.random()}",
    )
    held = _await(lambda: journal.noted(world.folder, ["held"], id=id))
    return held and (id, held["token"], _author(world, held))


def _author(world, note):
    return world.actors[note["actor"].partition(".")[0]]


def _await(look):
    deadline = time.monotonic() + 5 * limits.LEASE_TTL
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def kill_holder(world, rng):
    if running := _running_job(world, rng):
        id, _, actor = running
        with actor.afflicted:
            _struck("kill_holder", process=actor.name, id=id)
            actor.kill()


def wake_beside_successor(world, rng):
    """Freeze a worker in the middle of a job, and thaw it once another runs that job.

    It has struck only if the old holder tried its write while the new one held the lease.
    """
    if not _beside_successor.acquire(blocking=False):  # two at once would freeze both workers
        return
    try:
        if (running := _running_job(world, rng)) and _wake_late(world, *running):
            _struck("wake_beside_successor", process=running[2].name, id=running[0])
    finally:
        _beside_successor.release()


def _wake_late(world, id, token, actor):
    def successor():
        query = "select token from coordinator.leases where id = %s and token > %s and host <> %s"
        return ask(world.dsn, query, id, token, actor.name)

    def successor_at_work():
        return (
            (found := successor())
            and journal.noted(world.folder, ["held"], id=id, token=found)
            and found
        )

    def has_tried():
        return journal.noted(world.folder, ["counted", "fenced_out"], id=id, token=token)

    with actor.afflicted:
        journal.note("fault", fault="freeze", process=actor.name, id=id)
        actor.signal(signal.SIGSTOP)
        try:
            new_token = not has_tried() and _await(successor_at_work)
        finally:
            actor.signal(signal.SIGCONT)
        tried = new_token and _await(has_tried)
        # A write that was let through is followed by an ending, which takes the new lease away.
        return tried and (tried["kind"] == "counted" or successor() == new_token)


def _train(world, rng, seconds, **options):
    args = {"key": f"harness-{rng.random()}", "seconds": 0.05, "at_first": seconds}
    query = "select coordinator.enqueue('train', %s, %s, options => %s)"
    return ask(world.dsn, query, Jsonb(args), limits.LAB, Jsonb({"timeout": 10} | options))


def _running_member(world, rng):
    """Fill the lab with a gang that the load does not preempt. Gives a member's first note."""
    id = _train(world, rng, 3 * limits.LEASE_TTL, hosts=2, weight=2, priority=60, preemptible=True)
    rank = rng.randrange(2)
    return _await(lambda: journal.noted(world.folder, ["began"], id=id, rank=rank))


def kill_member(world, rng):
    with _in_lab:
        if (member := _running_member(world, rng)) and member["attempt"] == 1:
            with (actor := _author(world, member)).afflicted:
                _struck("kill_member", process=actor.name, id=member["id"])
                actor.kill()


def freeze_victim(world, rng):
    """Freeze a worker in the middle of a job, and then preempt that job."""
    with _in_lab:
        if not (member := _running_member(world, rng)) or member["attempt"] > 1:
            return
        with (actor := _author(world, member)).afflicted:
            _struck("freeze_victim", process=actor.name, id=member["id"])
            actor.signal(signal.SIGSTOP)
            try:
                _train(world, rng, 0.5, hosts=2, priority=100)
                time.sleep(rng.uniform(0.2, 1.5) * limits.LEASE_TTL)
            finally:
                actor.signal(signal.SIGCONT)


def skew(world, rng):
    """The clock jumps, and stays wrong."""
    actor = rng.choice(list(world.actors.values()))
    seconds = rng.choice([-1, 1]) * rng.choice([3, 600, 86_400, 400 * 86_400])
    with actor.afflicted:
        _struck("skew", process=actor.name, seconds=seconds)
        actor.skew(seconds)


def terminate(world, rng):
    share = rng.choice([0.1, 0.3, 1])
    count = ask(
        world.dsn,
        "select count(pg_terminate_backend(pid)) from pg_stat_activity"
        " where backend_type = 'client backend' and application_name <> %s and random() < %s",
        APPLICATION,
        share,
    )
    if count:
        _struck("terminate", backends=count)


def lose_reply(world, rng):
    function = rng.choice(REPLIES)
    proxy = world.proxy
    trap = proxy.drop_reply(function)
    if trap.sprung.wait(3):
        _struck("lose_reply", function=function)
    proxy.disarm(trap)


def half_open(world, rng):
    """Some connections go silent, and neither end is told for a while."""
    share, seconds = rng.choice([0.1, 0.3, 1]), rng.uniform(1, 2 * limits.CALL_TIMEOUT)
    if links := [link for link in world.proxy.links if rng.random() < share]:
        _struck("half_open", connections=len(links), seconds=round(seconds, 2))
        for link in links:
            link.blackhole()
        time.sleep(seconds)
        for link in links:
            link.cut()


def crash(world, rng):
    with world.server_fault:
        _struck("crash")
        world.pair.primary.crash()
        time.sleep(rng.choice([0, 0, 1.5 * limits.LEASE_TTL]))
        world.pair.primary.start()
        world.pair.catch_up()


def failover(world, rng):
    """The old primary comes back as the standby, so clients must pass over a read-only server."""
    with world.server_fault:
        _struck("failover")
        world.pair.fail_over()
        world.pair.add_standby()


def vanish(world, rng):
    """A failover in which the old primary's host closes no connection, and refuses none."""
    with world.server_fault:
        _struck("vanish")
        proxy = world.proxy
        proxy.blackhole()
        time.sleep(rng.uniform(0, limits.LEASE_TTL))
        world.pair.fail_over()
        time.sleep(rng.uniform(0, limits.CALL_TIMEOUT))
        world.pair.add_standby()
        proxy.heal()
        proxy.cut()


# How many of each a round has.
ROUND = {
    kill: 9,
    freeze: 8,
    lose_reply: 10,
    terminate: 5,
    half_open: 4,
    skew: 3,
    kill_holder: 2,
    wake_beside_successor: 2,
    kill_member: 1,
    freeze_victim: 1,
    crash: 1,
    failover: 1,
    vanish: 1,
}


def schedule(rng, names):
    """Endless. Every kind comes once, and then come shuffled rounds."""
    kinds = [fault for fault in ROUND if not names or fault.__name__ in names]
    deck = kinds
    while True:
        yield from rng.sample(deck, len(deck))
        deck = [fault for fault in kinds for _ in range(ROUND[fault])]


def strike(fault, world, rng):
    if fault in (crash, failover, vanish):
        fault(world, rng)
    else:
        # Another fault may have taken the database, or this one's connection, away.
        with contextlib.suppress(psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction):
            fault(world, rng)
