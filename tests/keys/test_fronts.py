"""Keys, locks and signals from the library and the command line."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import (
    AlreadyEnded,
    AsyncCoordinator,
    InvalidArgument,
    JobFailed,
    QueueTimeout,
    SignalTimeout,
    current_job,
)
from tests.support import wait_until
from tests.support.command import run_inline


def test_a_lock_lets_threads_in_one_at_a_time_with_rising_tokens(co):
    inside, tokens = [], []

    def hold(_):
        with co.lock("n") as lease:
            inside.append(lease)
            lease_count = len(inside) + len(co.leases("coordinator:locks"))
            tokens.append(lease.token)
            inside.pop()
            return lease_count

    with ThreadPoolExecutor(5) as pool:
        assert set(pool.map(hold, range(25))) == {2}
    assert tokens == sorted(set(tokens))


def test_an_async_lock_times_out_and_leaves_the_line(dsn):
    async def main():
        async with AsyncCoordinator(dsn) as co:
            async with co.lock("n"), co.lock("n", tenant="other", timeout=0):
                with pytest.raises(QueueTimeout, match="the lock 'n' was not free within"):
                    await co.lock("n", timeout=0)
                with pytest.raises(InvalidArgument, match="a lock has no option 'weight'"):
                    await co.lock("n", weight=2)
                with pytest.raises(InvalidArgument, match="a lock's name must be text of 1 to 255"):
                    await co.lock("n" * 256)
            async with co.lock("n", timeout=0):
                pass

    asyncio.run(main())


def test_the_worker_role_can_make_the_first_lock_and_signal(kernel, sql):
    job = kernel.enqueue("a")
    with sql.transaction(force_rollback=True):
        sql.execute("create role only_a_worker")
        kernel.call("grant_access", role="only_a_worker", level="worker")
        sql.execute("set local role only_a_worker")
        assert kernel.call("lock", name="n").status == "admitted"
        assert kernel.call("signal", id=job, name="go").status == "sent"


@pytest.mark.parametrize("style", ["plain", "async"])
def test_a_handler_gets_signals_in_order_also_inside_a_recorded_step(co, sql, style):
    def plain():
        job = current_job()
        return [job.step("first", lambda: job.wait_for("word")), job.wait_for("word")]

    async def awaiting():
        job = current_job()
        return [
            await job.astep("first", lambda: job.await_for("word")),
            await job.await_for("word"),
        ]

    job = co.task(plain if style == "plain" else awaiting, name="listen", resource="one").enqueue()
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(co.work, until_empty=True)
        for attempt, payload in ((2, {"z": 1, "a": 2}), (3, None)):
            wait_until(
                lambda n=attempt: (
                    (why := co.why(job.id)).gate == "signal" and why.details["attempt"] == n
                )
            )
            with sql.transaction():
                assert co.signal(job, "word", payload, conn=sql)
        working.result()
    first, second = job.result()
    assert (list(first), second) == (["z", "a"], None)
    assert not co.signal(job, "word")
    with pytest.raises(AlreadyEnded, match="has ended as completed"):
        co.signal(job, "word", 3)


def test_an_uncaught_timeout_fails_the_job_and_a_retry_by_hand_waits_afresh(co):
    @co.task
    def approve():
        with pytest.raises(SignalTimeout):
            current_job().wait_for("ok", timeout=0)
        return current_job().wait_for("ok", timeout=0.05)

    job = approve.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="the signal 'ok' did not come within") as failure:
        job.result()
    assert failure.value.cause == "signal_timeout"
    co.retry(job.id)
    co.signal(job, "ok", "at last")
    co.work(until_empty=True)
    assert job.result() == "at last"


def test_the_commands(dsn, co, sql):
    def command(*words, status=0):
        return run_inline(words, status, {"COORDINATOR_DSN": dsn})

    flags = ["--unique-key", "u", "--debounce", "1m", "--serial-key", "s", "--on-failure", "alert"]
    [id] = {command("enqueue", "a", *flags).stdout.strip() for _ in range(2)}
    second = command("enqueue", "a", "--serial-key", "s").stdout.strip()
    assert f"behind {id}" in command("why", second).stdout
    assert "serial_key" in command("queue").stdout
    assert "needs a unique_key" in command("enqueue", "a", "--debounce", "5", status=1).stderr

    assert "sent job" in command("signal", id, "go", '"yes"').stderr
    assert '"repeated"' in command("signal", id, "go", '"yes"', "--json").stdout
    assert "not JSON" in command("signal", id, "go", "yes", status=2).stderr
    command("cancel", id)
    assert "has ended as cancelled" in command("signal", id, "other", status=1).stderr

    with co.lock("n"):
        waiting = command("run", "--lock", "n", "--timeout", "0", "--", "true", status=124)
    assert "the lock was not free" in waiting.stderr
    assert "--serial-key" in command("run", "--lock", "n", "one", "--", "true", status=2).stderr


def test_a_task_declares_its_unique_key_or_its_debounce(co):
    @co.task(unique_key="all")
    def rebuild(): ...

    @co.task(debounce=600)
    def reindex(doc): ...

    assert rebuild.enqueue().id == rebuild.enqueue().id
    [id] = {reindex.options(unique_key="doc:9").enqueue(9).id for _ in range(2)}
    assert "it is debounced" in co.why(id).reason
    with pytest.raises(InvalidArgument, match="debounce needs a unique_key"):
        reindex.enqueue(9)
    with pytest.raises(InvalidArgument, match="retry_on is the task's"):
        reindex.options(retry_on=KeyError)
    with pytest.raises(InvalidArgument, match="idempotency_key is one job's"):
        co.task(reindex.function, idempotency_key="k")


@pytest.mark.parametrize("option", ["serial_key", "unique_key"])
@pytest.mark.parametrize("key", ["doc:{doc}", "{doc.id}", lambda doc: doc])
def test_a_declared_key_is_no_template(co, option, key):
    def reindex(doc): ...

    with pytest.raises(InvalidArgument, match="is not made from their arguments"):
        co.task(reindex, **{option: key})
