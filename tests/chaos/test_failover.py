"""Failover to a real streaming standby, with one DSN that names both servers."""

from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from coordinator import Coordinator, LeaseLost, UnknownRequest
from coordinator.db.schema.views import view_columns
from tests.support.replication import ask
from tests.support.server import with_options
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

AWAITING_STANDBY = "from pg_stat_activity where wait_event = 'SyncRep'"


def test_a_synchronous_standby_keeps_jobs_leases_and_places(synchronous):
    with Coordinator(synchronous.dsn) as co, ThreadPoolExecutor() as pool:
        acknowledged, enough = [], []

        @co.task
        def echo(n: int):
            return n

        def produce():
            while not enough:
                acknowledged.append(echo.enqueue(len(acknowledged)))

        lease, ticket, producing = co.acquire("gpu"), co.request("gpu"), pool.submit(produce)
        wait_until(lambda: len(acknowledged) > 20)
        synchronous.fail_over()
        # The first host of the DSN comes back, and is now read-only.
        synchronous.add_standby()
        enough.append(True)
        producing.result()

        lease.release()
        with ticket.wait(30) as successor:
            assert successor.token > lease.token
        with Coordinator(synchronous.dsn) as newcomer:
            assert newcomer.resource("default").queued == len(acknowledged)
        co.work(until_empty=True)
        assert [job.result() for job in acknowledged] == list(range(len(acknowledged)))


def test_a_repeated_call_is_not_acknowledged_before_the_standby_has_it(synchronous, connect):
    """A commit whose wait for the standby is cut short is visible on the primary all the same."""
    dsn = synchronous.primary.dsn
    sql = connect(dsn)
    sql.execute("select coordinator.register_resource('cpu', capacity => 1)")
    held = sql.execute("select * from coordinator.acquire('cpu')").fetchone()
    waiting = sql.execute("select * from coordinator.acquire('cpu')").fetchone()
    synchronous.cut_standby_off()
    repeated = [
        f"enqueue('echo', call_id => '{uuid4()}')",
        f"enqueue_many('echo', '[{{}}]', call_id => '{uuid4()}')",
        "enqueue('echo', idempotency_key => 'once')",
        f"acquire('gpu', call_id => '{uuid4()}')",
        f"release({held.id}, {held.token})",
    ]
    # These two would tell the waiter of the grant that the release made.
    asking = [f"admission_status({waiting.id})", f"poll_tickets(array[{waiting.id}])"]
    with ThreadPoolExecutor() as pool:
        for call in [*(each for each in repeated for _ in range(2)), *asking]:
            answer = pool.submit(ask, dsn, f"select from coordinator.{call}")
            wait_until(lambda a=answer: a.done() or ask(dsn, f"select true {AWAITING_STANDBY}"))
            assert not answer.done(), call
            sql.execute(f"select pg_terminate_backend(pid, 30000) {AWAITING_STANDBY}")
            assert answer.exception(30)


def test_an_asynchronous_standby_loses_the_last_commits_and_tokens_still_rise(asynchronous):
    with Coordinator(asynchronous.dsn) as co:
        runs = []

        @co.task
        def echo(n: int):
            runs.append(n)

        kept = echo.enqueue(1)
        asynchronous.catch_up()
        asynchronous.cut_standby_off()
        lost = echo.options(idempotency_key="two").enqueue(2)
        co.work(concurrency=1, until_empty=True)
        for _ in range(50):
            co.acquire("gpu").release()
        stale = co.acquire("gpu")
        asynchronous.fail_over()
        assert ask(asynchronous.primary.dsn, "select coordinator.skip_ids(1)") < stale.id
        ask(asynchronous.primary.dsn, "select coordinator.skip_ids()")

        with co.acquire("gpu", timeout=30) as fresh:
            assert fresh.token > stale.token
            assert stale.wait_lost(30)
            with pytest.raises(LeaseLost):
                stale.release()
            assert [lease.token for lease in co.leases("gpu")] == [fresh.token]
        with pytest.raises(UnknownRequest):
            co.why(lost.id)
        assert kept.status().status == "queued"
        again = echo.options(idempotency_key="two").enqueue(2)
        assert again.id > stale.id
        co.work(concurrency=1, until_empty=True)
        assert runs == [1, 2, 1, 2]


def test_connections_left_on_a_read_only_server_are_dropped(asynchronous):
    """The old primary stays up and refuses writes, with SQLSTATE 25006, as a demoted one does."""
    old = asynchronous.primary
    with Coordinator(asynchronous.dsn, call_timeout=1) as co, ThreadPoolExecutor() as pool:

        @co.task
        def echo(n: int):
            return n

        worker = co.worker()
        working = pool.submit(worker.run)
        try:
            lease = co.acquire("gpu")
            assert echo.enqueue(1).result(30) == 1
            ask(old.dsn, "alter system set default_transaction_read_only = on")
            ask(old.dsn, "select pg_reload_conf()")
            wait_until(lambda: ask(old.dsn, "show transaction_read_only") == "on")
            asynchronous.catch_up()
            asynchronous.promote()

            assert echo.enqueue(2).result(30) == 2
            lease.release()
            assert "in a read-only transaction" in old.cluster.log.read_text()
            wait_until(lambda: ask(old.dsn, _OTHER_CLIENTS) == 0)
            wait_until(lambda: co.health().ok)
        finally:
            worker.stop()
            working.result()


_OTHER_CLIENTS = """
    select count(*) from pg_stat_activity
    where backend_type = 'client backend' and pid <> pg_backend_pid()
"""


def test_a_reader_can_use_every_view_and_why_on_a_standby(asynchronous, connect):
    primary = asynchronous.primary.dsn
    with Coordinator(primary) as co:
        co.register_resource("api", rate="1/hour", tenant_limit=5, fair_share=True)
        co.register_resource("paid", capacity=5)
        co.register_resource("box", per_host=1)
        co.set_budget("spend", {"usd": 1}, period="day")
        co.set_schedule("nightly", "0 3 * * *", "echo")
        ask(primary, "select coordinator.register_worker('w', '{default}', '{\"echo\": {}}')")
        asked = {
            "slots": {"resource": "gpu", "also": {"paid": 1}},
            "rate": {"resource": "api", "tenant": "acme"},
            "budget": {"resource": "paid", "budget": "spend", "cost": {"usd": 1}},
            "host_slots": {"resource": "box"},
        }
        leases = [co.acquire(**options) for options in asked.values()]
        wait_until(lambda: co.health().listening)
        waiting = {gate: co.request(**options) for gate, options in asked.items()}
        waiting["workers_busy"] = co.enqueue("echo")
        waiting["no_worker"] = co.enqueue("other")
        waiting["no_runner"] = co.enqueue("echo", labels=["linux"])
        waiting["time"] = co.enqueue("echo", delay=3600)
        waiting["dependencies"] = co.enqueue("echo", depends_on=[waiting["time"].id])
        ended = co.enqueue("echo")
        ended.cancel()
        ask(primary, "create role analyst login in role coordinator_reader")
        asynchronous.catch_up()

        reader = connect(with_options(asynchronous.standby.dsn, user="analyst"))
        assert reader.execute("select pg_is_in_recovery()").fetchone()[0]
        rows = {
            view: reader.execute(f"select * from coordinator.{view}").fetchall()
            for view in view_columns().keys() - {"tokens", "payloads"}
        }
        assert len(rows["leases"]) == len(leases) and len(rows["queue"]) == len(waiting)

        def why(request):
            return reader.execute("select * from coordinator.why(%s)", [request.id]).fetchone()

        assert [why(request).gate for request in waiting.values()] == list(waiting)
        assert (why(leases[0]).status, why(ended).status) == ("admitted", "terminal")
