"""Workers that die, freeze, lose their database or disagree about the time."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator
from coordinator.errors import JobInterrupted
from coordinator.worker.loop import exchange
from tests.support import wait_until
from tests.support.proxy import Proxy
from tests.worker.leases import LEASE, wait_lease_lengths

EXPIRED, COMPLETED = ("interrupted", "lease_expired"), ("completed", None)


@pytest.mark.slow
def test_one_holder_after_workers_and_recovery_start_together(co, fleet, sql, attempts):
    job = co.enqueue("gated", resource="one", backoff=0)
    others = [co.enqueue("brief", {"seconds": 0.02}, resource="one") for _ in range(3)]
    holder = fleet.start(lease_ttl=LEASE)
    fleet.wait_for("start")
    holder.kill()
    holder.wait()
    (fleet.folder / "events").write_text("")
    fleet.open()
    wait_until(
        lambda: sql.execute("select expires_at < now() from coordinator.leases").fetchone()[0]
    )

    workers = [fleet.start(until_empty=True) for _ in range(3)]
    fleet.wait_for("startup")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: co.recover(), range(30)))
    assert [worker.wait(60) for worker in workers] == [0, 0, 0]
    assert attempts(job) == [EXPIRED, COMPLETED]
    assert [attempts(other) for other in others] == [[COMPLETED]] * 3
    assert (len(fleet.events("start")), fleet.peak()) == (4, 1)


@pytest.fixture
def no_safety_poll(co, monkeypatch):
    """Then a missed wake-up is a hang, not a delay that a test would have to time."""
    monkeypatch.setattr(exchange, "_SAFETY_POLL_SECONDS", 3600)
    monkeypatch.setattr(co._core, "lease_ttl", 3600)


def test_a_job_committed_after_the_worker_went_idle_starts(co, working, connect, no_safety_poll):
    task = co.task(name="job", resource="one")(lambda: "ran")
    conn = connect(autocommit=False)
    with working():
        for _ in range(5):
            late = task.options(conn=conn).enqueue()
            assert task.enqueue().result(30) == "ran"
            conn.commit()
            assert late.result(30) == "ran"


def test_a_worker_asks_again_if_its_job_is_stopped_before_it_is_sent(
    co, sql, working, no_safety_poll
):
    task = co.task(name="job", resource="one")(lambda: "ran")
    with working(concurrency=1):
        wait_until(lambda: sql.execute("select from coordinator.workers where idle = 1").rowcount)
        with sql.transaction():
            job = task.options(conn=sql).enqueue()
            wait_until(
                lambda: sql.execute(
                    "select status = 'admitted' from coordinator.admission_status(%s)", [job.id]
                ).fetchone()[0]
            )
            sql.execute("select coordinator.cancel(%s)", [job.id])
        assert job.wait(30).state == "cancelled"
        assert task.enqueue().result(30) == "ran"


@pytest.mark.large
def test_five_slots_released_at_once_all_refill(co, fleet, connect):
    """With the jobs spread over workers that did not free the slots."""
    co.register_resource("five", capacity=5)
    conn = connect()
    held = [conn.execute("select * from coordinator.acquire('five')").fetchone() for _ in range(5)]
    co.enqueue_many("gated", [{}] * 15, resource="five")
    for _ in range(2):
        fleet.start(resources=["five"], concurrency=3)
    wait_until(lambda: len(conn.execute("select 1 from coordinator.workers").fetchall()) == 2)

    with conn.transaction():
        for ticket in held:
            conn.execute("select coordinator.release(%s, %s)", [ticket.id, ticket.token])
    assert sorted(start["slot"] for start in fleet.wait_for("start", 5)) == [0, 1, 2, 3, 4]
    fleet.open()
    fleet.wait_for("end", 15)
    assert fleet.peak() == 5


@pytest.mark.slow
def test_a_killed_workers_jobs_are_retried_or_ended(co, fleet, attempts):
    """Nobody calls recovery: the surviving worker sees to it."""
    retried, last = co.enqueue("gated", backoff=0), co.enqueue("gated", max_attempts=1)
    victim = fleet.start(lease_ttl=LEASE)
    fleet.wait_for("start", 2)
    fleet.start()
    victim.kill()
    victim.wait()
    fleet.open()
    assert retried.result(60) == 2
    with pytest.raises(JobInterrupted, match="lease"):
        last.result(60)
    assert (attempts(retried), attempts(last)) == ([EXPIRED, COMPLETED], [EXPIRED])


@pytest.mark.parametrize("lease_ttl", [600, pytest.param(LEASE, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_result_is_sent_again_until_the_database_is_back(own_server, fleet, attempts, lease_ttl):
    """With an outage shorter than the lease and one longer."""
    with Coordinator(own_server.dsn) as co:
        job = co.enqueue("stubborn")
        fleet.start(own_server.dsn, lease_ttl=lease_ttl, resources=["default"])
        fleet.wait_for("start")
        own_server.crash()
        fleet.open()
        (end,) = fleet.wait_for("end")
        if lease_ttl == LEASE:
            wait_until(lambda: time.monotonic() > end["at"] + LEASE)
        own_server.start()
        assert job.result(60) == 1
        assert co.enqueue("brief").result(60)
    assert attempts(job, own_server.dsn) == [COMPLETED]


@pytest.mark.slow
def test_a_healthy_job_outlives_ten_leases(co, fleet, sql, attempts):
    lease = 1.5
    job = co.enqueue("gated", resource="one", timeout=600)
    fleet.start(lease_ttl=lease)
    fleet.wait_for("start")
    wait_lease_lengths(co, sql, job, 10, lease)
    fleet.open()
    assert job.result(60) == 1
    assert attempts(job) == [COMPLETED]


@pytest.mark.slow
def test_handlers_that_hog_their_interpreter_keep_the_lease(co, fleet, attempts):
    """A blocked loop, a spinning thread, and a child that holds its GIL."""
    jobs = []
    for task in ("blocks_loop", "spins", "child_holds_gil"):
        jobs.append(co.enqueue(task, {"seconds": 3 * LEASE}))
        fleet.start(lease_ttl=LEASE, tasks=[task])
    wait_until(lambda: co.recover() and all(map(attempts, jobs)), timeout=90, interval=0.3)
    assert [attempts(job) for job in jobs] == [[COMPLETED]] * 3


@pytest.mark.slow
def test_a_thread_that_holds_the_gil_is_fenced_out(co, fleet, sql, attempts):
    sql.execute("create table writes (attempt int); grant all on writes to public")
    os.mkfifo(fleet.folder / "pipe")
    job = co.enqueue("holds_gil_then_writes", resource="one", backoff=0)
    frozen = fleet.start(lease_ttl=LEASE)
    fleet.wait_for("start")
    successor = fleet.start()
    assert job.result(60) == "fresh"
    successor.terminate()
    successor.wait(60)

    (fleet.folder / "pipe").write_text("x")
    (refusal,) = fleet.wait_for("fenced out")
    assert (refusal["error"], refusal["lost"]) == ("LeaseLost", True)
    assert co.enqueue("brief", resource="one").result(60) == frozen.pid
    assert sql.execute("select * from writes").fetchall() == [(2,)]
    assert attempts(job) == [EXPIRED, COMPLETED]


def test_a_worker_frozen_past_its_registration_carries_on(co, fleet, sql):
    worker = fleet.start(lease_ttl=LEASE)
    co.enqueue("brief").result(60)
    worker.send_signal(signal.SIGSTOP)
    sql.execute("select coordinator.unregister_worker(owner) from coordinator.workers")
    worker.send_signal(signal.SIGCONT)
    assert co.enqueue("brief").result(60) == worker.pid


@pytest.mark.slow
def test_skewed_clocks_have_no_effect(co, fleet, sql, attempts):
    for skew in (-600, 600):
        fleet.start(lease_ttl=LEASE, concurrency=1, env={"CLOCK_SKEW": str(skew)})
    behind, ahead = sorted(event["wall"] for event in fleet.wait_for("startup", 2))
    assert ahead - behind > 1100

    jobs = [co.enqueue("gated", timeout=120, delay=0.2) for _ in range(2)]
    assert len({start["pid"] for start in fleet.wait_for("start", 2)}) == 2
    wait_lease_lengths(co, sql, jobs[1], 1.5)
    fleet.open()
    assert [job.result(60) for job in jobs] == [1, 1]
    assert [attempts(job) for job in jobs] == [[COMPLETED]] * 2


@pytest.mark.parametrize("listening", ["through the pooler", "directly"])
@pytest.mark.slow
def test_more_workers_than_pooled_connections(co, pgbouncer, fleet, sql, listening):
    co.register_resource("two", capacity=2)
    env = {"COORDINATOR_LISTEN_DSN": pgbouncer.direct_dsn} if listening == "directly" else {}
    count = pgbouncer.pool_size + 1
    options = {"resources": ["default", "two"], "concurrency": 1, "env": env}
    workers = [fleet.start(pgbouncer.dsn, **options) for _ in range(count)]
    with Coordinator(pgbouncer.dsn) as pooled:
        pooled.enqueue_many("gated", [{}] * count)
        assert len({start["pid"] for start in fleet.wait_for("start", count)}) == count
        fleet.open()
        fleet.wait_for("end", count)
        (fleet.folder / "events").write_text("")
        for job in pooled.enqueue_many("brief", [{"seconds": 0.01}] * 30, resource="two"):
            job.result(60)
    for worker in workers:
        worker.terminate()
    assert [worker.wait(60) for worker in workers] == [0] * count
    assert len(fleet.events("start")) == 30
    assert fleet.peak() <= 2
    states = sql.execute("select state, count(*) from coordinator.history group by 1").fetchall()
    assert states == [("completed", 30 + count)]


@pytest.mark.direct
def test_a_worker_replaces_a_silent_listener_and_health_shows_the_gap(dsn, co, monkeypatch):
    monkeypatch.setattr(exchange, "_SAFETY_POLL_SECONDS", 3600)
    with (
        Proxy(dsn) as proxy,
        Coordinator(proxy.dsn, lease_ttl=3600, call_timeout=0.5) as far,
        ThreadPoolExecutor(1) as pool,
    ):
        far.task(name="job")(lambda: "ran")
        running = pool.submit(far.work)
        try:
            wait_until(lambda: far.health().listening)
            next(link for link in reversed(proxy.links) if link.listens).blackhole()
            assert co.enqueue("job").result(30) == "ran"
            wait_until(lambda: far.health().listener_gaps and far.health().listening)
        finally:
            far.stop_work(0)
        running.result()


@pytest.mark.direct
def test_a_worker_drops_connections_that_turn_read_only(co, working, sql, attempts):
    """As after a failover, and while a job runs."""
    sql.execute("""
        create table demoted (pid int);
        create or replace function coordinator._now() returns timestamptz language sql as $$
            select set_config('transaction_read_only', 'on', true) from public.demoted
            where pid = pg_backend_pid();
            select clock_timestamp()
        $$
    """)

    @co.task
    def fails_over():
        return sql.execute("""
            insert into demoted select pid from pg_stat_activity
            where pid <> pg_backend_pid() and datname = current_database()
        """).rowcount

    with working():
        for _ in range(2):
            job = fails_over.enqueue()
            assert job.result(60) >= 2
            assert attempts(job) == [COMPLETED]
