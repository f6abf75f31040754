"""Workers and holders to whom the server grants fewer connections than they would use."""

import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo

from coordinator import Coordinator, current_job
from coordinator.db.operations import Call
from coordinator.db.postgres.lending import lending_of
from coordinator.worker.loop import calls
from tests.support import wait_until

pytestmark = pytest.mark.direct


@pytest.fixture
def role(sql):
    name = f"limited_{uuid.uuid4().hex}"
    sql.execute(f"create role {name} login password 'secret' in role coordinator_worker")
    yield name
    sql.execute(f"drop role {name}")


@pytest.fixture
def limited(co, dsn, role):
    with Coordinator(make_conninfo(dsn, user=role, password="secret"), lease_ttl=3) as limited:
        yield limited


def wait_for_renewal(deadline):
    first = deadline()
    wait_until(lambda: deadline() > first, timeout=10)


@pytest.mark.parametrize("limit", [1, 2, 3])
def test_a_worker_renews_and_records_steps_on_what_it_has(limited, sql, role, attempts, limit):
    sql.execute(f"alter role {role} connection limit {limit}")

    @limited.task
    def job():
        wait_for_renewal(lambda: current_job()._attempt.deadline)
        return current_job().step("one", lambda: 1)

    jobs = job.enqueue_many([{}] * 4)
    limited.work(until_empty=True)
    assert [attempts(each) for each in jobs] == [[("completed", None)]] * 4


def test_so_does_the_holder_of_a_ticket(limited, sql, role):
    sql.execute(f"alter role {role} connection limit 1")
    with ThreadPoolExecutor(1) as pool:
        with limited.acquire("one") as lease:
            waiting = pool.submit(limited.acquire, "one", timeout=30)
            wait_for_renewal(lambda: lease.deadline)
        waiting.result().release()
    assert sql.execute("select state from coordinator.history").fetchall() == [("completed",)] * 2


async def test_a_cancelled_call_does_not_close_the_connection_that_it_borrowed(limited, sql, role):
    limited.status()
    sql.execute(f"alter role {role} nologin")
    pool, lending = limited._core.pool(), lending_of(limited._core.transport)
    with lending._lock:  # so that it borrows after it is cancelled, and has sent nothing
        call = asyncio.create_task(pool.arun(Call("schema_version")))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
    wait_until(lambda: lending._refused_at > 0)
    assert limited.status()
    pool.close()


def test_a_client_spreads_out_again_once_it_may(limited, sql, role):
    sql.execute(f"alter role {role} connection limit 1")
    with limited.acquire("one") as lease:
        wait_for_renewal(lambda: lease.deadline)
        sql.execute(f"alter role {role} connection limit -1")
        wait_until(lambda: limited.inspect(lease.id) and limited.health().connections == 3)


def test_a_worker_that_cannot_renew_takes_no_jobs(co, working, sql, caplog):
    job = co.task(name="job")(lambda: "ran").enqueue()
    sql.execute("alter function coordinator.renew_many rename to hidden")
    with working():
        wait_until(lambda: "cannot renew" in caplog.text)
        registered = "select expires_at from coordinator._worker"
        before = sql.execute(registered).fetchall()
        co.enqueue("job")
        time.sleep(0.7)
        wait_until(lambda: sql.execute(registered).fetchall() != before)  # it has called since
        assert co.inspect(job.id).status == "queued"
        sql.execute("alter function coordinator.hidden rename to renew_many")
        assert job.result(30) == "ran"


def test_a_worker_whose_client_was_closed_renews_on_the_next_one(co, working, attempts):
    task = co.task(name="job")(lambda: current_job().lost)
    with working():
        task.enqueue().result(30)
        co.close()
        assert task.enqueue().result(30) is False


def test_results_go_in_calls_that_are_bounded_in_bytes(co, monkeypatch):
    sizes, exchange = [], calls.WorkerCalls.exchange

    async def measured(self, reports, *rest):
        sizes.append(sum(len(report.encode()) for report in reports))
        return await exchange(self, reports, *rest)

    monkeypatch.setattr(calls.WorkerCalls, "exchange", measured)

    @co.task
    async def job():
        return "𝄞" * 250_000

    jobs = job.enqueue_many([{}] * 12)
    co.work(12, until_empty=True)
    assert {len(each.result()) for each in jobs} == {250_000}
    assert 2_000_000 < max(sizes) <= 4 << 20
