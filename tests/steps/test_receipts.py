"""Steps under a shared key, and the receipts beneath them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator, JobError, JobFailed, PermanentFailure, current_job
from coordinator.worker.job import receipts
from tests.support import wait_until


@pytest.fixture
def ask(sql):
    def ask(function, holder, *arguments, more=""):
        marks = ", ".join(["%s"] * (2 + len(arguments)))
        query = f"select * from coordinator.{function}_receipt({marks}{more})"
        return sql.execute(query, [*holder, *arguments]).fetchone()

    return ask


def test_a_claim_lapses_and_its_displaced_owner_can_write_nothing(ask, hold, clock):
    first, second = hold(), hold()
    old = ask("claim", first, "op", "1")
    clock.advance(61)
    assert ask("heartbeat", first, old.receipt, old.lease).status == "renewed"  # nobody took it
    assert ask("claim", second, "op", "1").status == "busy"
    clock.advance(60)
    new = ask("claim", second, "op", "1")
    assert (new.status, new.receipt) == ("claimed", old.receipt)
    for holder, lease in [(first, old.lease), (first, new.lease), (second, old.lease)]:
        for function in ("heartbeat", "complete", "fail", "skip"):
            assert ask(function, holder, old.receipt, lease).status == "lease_lost"
    answers = [ask("complete", second, new.receipt, new.lease, out).status for out in "778"]
    assert answers == ["completed", "completed", "lease_lost"]
    assert ask("claim", first, "op", "1").output == 7


def test_what_a_claim_finds(ask, hold, clock, sql):
    job, other = hold(), hold()

    def after(function, key, more=""):
        claim = ask("claim", job, "op", key)
        ask(function, job, claim.receipt, claim.lease, more=more)
        return ask("claim", other, "op", key).status

    assert after("skip", "1") == after("fail", "2") == "claimed"
    assert after("fail", "3", ", retryable => false") == "failed"
    assert ask("claim", other, "op", "3", more=", force => true").status == "claimed"
    assert after("complete", '{"a": 1, "b": 2}') == "completed"
    clock.advance(10)
    for holder, more, status in [
        (other, ", stale_after => '11 s'", "completed"),
        (hold("acme"), "", "claimed"),
        (other, ", scope => 'another key'", "claimed"),
        (other, ", stale_after => '10 s'", "claimed"),
        (job, ", force => true", "busy"),
    ]:
        assert ask("claim", holder, "op", '{"b":2,"a":1}', more=more).status == status, more
    sql.execute("select coordinator.release(%s, %s)", other)  # its claims end with it
    assert ask("claim", job, "op", "1").status == "claimed"

    clock.advance(31 * 86400)
    sql.execute("select coordinator.maintain()")
    assert not sql.execute("select from coordinator.receipts").rowcount


def test_one_flight_across_workers_whose_waits_are_woken(dsn, co, sql, monkeypatch):
    monkeypatch.setattr(receipts, "_SAFETY_POLL_SECONDS", 3600)
    ran, may_end = [], threading.Event()

    def work():
        ran.append(current_job().id)
        assert may_end.wait(60)
        if len(ran) == 1:
            raise JobError("the first holder fails, and the next takes over")
        return ran[-1]

    def serve():
        with Coordinator(dsn, lease_ttl=600) as host:
            host.task(lambda: current_job().step("s", work, key="k", wait=600), name="t")
            host.work(2, until_empty=True)

    jobs = co.enqueue_many("t", [{}] * 4, backoff=0)
    with ThreadPoolExecutor(2) as pool:
        hosts = [pool.submit(serve) for _ in range(2)]
        try:
            both_wait = "select from coordinator._receipt where cardinality(waiters) = 2"
            wait_until(lambda: sql.execute(both_wait).rowcount)
        finally:
            may_end.set()
        assert jobs.results(timeout=45) == [ran[1]] * 4
    assert [host.result() for host in hosts] == [None, None]
    assert len(ran) == 2


def test_a_job_keeps_its_result_and_a_permanent_failure_is_shared(co):
    ran = []

    def work(key):
        ran.append(key)
        if key == "bad":
            raise PermanentFailure("no such page")
        return len(ran)

    @co.task(backoff=0)
    async def fetch(key: str, force: bool = False) -> int:
        result = await current_job().astep("fetch", lambda: work(key), key=key, force=force)
        if current_job().attempt == 1:
            raise JobError("again")
        return result

    jobs = [fetch.enqueue(*each) for each in [("a",), ("a", True), ("a",), ("bad",), ("bad",)]]
    co.work(1, until_empty=True)
    assert [job.result(0) for job in jobs[:3]] == [1, 2, 2]
    with pytest.raises(JobFailed, match=r"failed for good under this key: .*no such page"):
        jobs[-1].result(0)
    assert ran == ["a", "a", "bad"]


def test_a_changed_credential_gets_one_more_try_and_stores_no_failure(co, sql):
    @co.task(max_attempts=1)
    def fetch(changes: int) -> str:
        scopes = [f"key-{n}" for n in range(changes + 1)]

        def work():
            return scopes.pop(0) if len(scopes) > 1 else scopes[0]

        return current_job().step("s", work, key=changes, scope=lambda: scopes[0])

    once, twice = fetch.enqueue(1), fetch.enqueue(2)
    co.work(until_empty=True)
    assert once.result(0) == "key-1"
    with pytest.raises(JobFailed, match="keeps changing"):
        twice.result(0)
    states = sorted(row.state for row in sql.execute("select state from coordinator.receipts"))
    assert states == ["completed", "skipped", "skipped", "skipped"]


def test_a_wait_that_runs_out_leaves_the_receipt_alone(co, ask, hold):
    claim = ask("claim", holder := hold(), "s", "1")
    task = co.task(lambda: current_job().step("s", int, key=1, wait=0.05), name="t", backoff=0)
    job = task.enqueue()
    co.work(until_empty=True)
    assert [f"for job {holder[0]}" in row.error for row in co.history(id=job.id)] == [True] * 3
    assert ask("complete", holder, claim.receipt, claim.lease).status == "completed"
