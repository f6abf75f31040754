"""Whatever a handler returns or raises, that job alone is affected and its slot is freed."""

import asyncio
import functools
import logging
import sys
import threading

import pytest

from coordinator import JobLogFilter, current_job
from coordinator.errors import InvalidArgument, JobError, JobFailed, PermanentFailure
from tests.support import wait_until


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


class Treacherous(dict):
    def items(self):
        raise KeyboardInterrupt


class HalfMade(JobError):
    def __init__(self):
        pass


def throw(error):
    raise error


def circular():
    loop = []
    loop.append(loop)
    return loop


MISCHIEF = {
    "object": (object, "type object has no JSON form"),
    "nan": (lambda: [float("nan")], "cannot be stored"),
    "nul": (lambda: {"a\0": 1}, "NUL"),
    "surrogate": (lambda: "\ud800", "not valid Unicode"),
    "large": (lambda: "x" * (2 << 20), "limit"),
    "large as jsonb": (lambda: [1e300] * 10_000, "limit"),
    "deep": (lambda: functools.reduce(lambda inner, _: [inner], range(100_000), []), "deep"),
    "circular": (circular, "circular"),
    "long number": (lambda: 10**200_000, "cannot be stored"),
    "treacherous": (lambda: Treacherous(a=1), "KeyboardInterrupt"),
    "exit": (lambda: sys.exit(3), "SystemExit: 3"),
    "interrupt": (lambda: throw(KeyboardInterrupt()), "KeyboardInterrupt"),
    "cancelled": (lambda: throw(asyncio.CancelledError()), "CancelledError"),
    "stop iteration": (lambda: throw(StopIteration()), "StopIteration"),
    "generator exit": (lambda: throw(GeneratorExit()), "GeneratorExit"),
    "unprintable": (lambda: throw(Unprintable()), "Unprintable"),
    "unstorable message": (lambda: throw(ValueError("a\0\ud800")), r"ValueError: a\x00\ud800"),
    "long message": (lambda: throw(ValueError("x" * (2 << 20))), "ValueError: xxx"),
    "half made": (lambda: throw(HalfMade()), "HalfMade"),
    "unstorable detail": (lambda: throw(JobError("no", result=object())), "no JSON form"),
    "unstorable cause": (lambda: throw(JobError("no", cause="\0")), "cannot be stored"),
    "odd cause": (lambda: throw(JobError("no", cause=object())), "no"),
}


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("resource", ["one", "default"])
def test_mischief_fails_its_own_job(co, sql, kind, resource):
    def plain(name: str):
        return MISCHIEF[name][0]() if name else "fine"

    async def awaited(name: str):
        return plain(name)

    task = co.task(plain if kind == "plain" else awaited, resource=resource, max_attempts=1)
    jobs = {name: (task.enqueue(name), task.enqueue("")) for name in MISCHIEF}
    co.work(concurrency=64, until_empty=True)

    for name, (mischief, neighbour) in jobs.items():
        with pytest.raises(JobFailed) as failure:
            mischief.result()
        assert MISCHIEF[name][1] in failure.value.error, name
        assert neighbour.result() == "fine"
    assert sql.execute("select from coordinator.leases").fetchall() == []


@pytest.mark.parametrize("args", ['{"n": 1e5000}', '{"n": ' + "[" * 2000 + "]" * 2000 + "}"])
def test_arguments_that_python_cannot_read_affect_no_other_job(co, sql, args):
    task = co.task(name="job", deploy_wait=0)(lambda n: "fine")
    before = task.enqueue(1)
    try:
        sql.execute("select coordinator.enqueue('job', %s::jsonb)", [args])
    except Exception as error:
        assert error.sqlstate == "CO009"  # noqa: PT017 (refusing them is as good)
    after = task.enqueue(2)
    co.work(until_empty=True)
    assert [before.result(), after.result()] == ["fine", "fine"]


def test_exit_in_a_task_that_the_handler_started(co):
    async def leave():
        sys.exit(1)

    @co.task(max_attempts=1)
    async def job():
        await asyncio.gather(leave())

    failed = job.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="SystemExit"):
        failed.result()


@pytest.mark.large
def test_many_large_results(co):
    task = co.task(name="job")(lambda: "x" * 1_000_000)
    jobs = task.enqueue_many([{}] * 20)
    co.work(concurrency=20, until_empty=True)
    assert {len(job.result()) for job in jobs} == {1_000_000}


def test_retries_wait_for_their_backoff_and_each_is_in_history(co, sql, attempts):
    @co.task(max_attempts=3, backoff=0.1)
    def flaky():
        if current_job().attempt < 3:
            raise ConnectionError("try later")
        return "third time"

    job = co.enqueue("flaky")  # by name, so the limits come from the worker's declaration
    co.work(until_empty=True)
    assert job.result() == "third time"
    assert attempts(job) == [("failed", "error"), ("failed", "error"), ("completed", None)]
    first, second, _ = sql.execute("select * from coordinator.history order by attempt")
    assert first.error.startswith("ConnectionError: try later\n\nTraceback")
    assert (second.admitted_at - first.finished_at).total_seconds() >= 0.05


@pytest.mark.parametrize(("error", "tries"), [(JobError, 2), (PermanentFailure, 1)])
def test_failing_on_purpose(co, attempts, error, tries):
    @co.task(max_attempts=2, backoff=0)
    def job():
        raise error("no such page", result={"page": 9})

    failed = job.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobFailed) as failure:
        failed.result()
    assert (failure.value.error, failure.value.result) == ("no such page", {"page": 9})
    assert len(attempts(failed)) == tries


def test_what_a_handler_knows_and_records(co, sql):
    co.register_resource("gpu", capacity=4)

    @co.task(resource="gpu", weight=2, tenant="acme", also={"one": 1})
    def job(n: int):
        job = current_job()
        job.record_usage(input_tokens=5, images=1)
        job.record_usage(input_tokens=2, output_tokens=3)
        with pytest.raises(InvalidArgument, match="input_tokens"):
            job.record_usage(input_tokens=float("nan"))
        names = "id task args attempt token resource tenant slot slots also lost stopping"
        return {name: getattr(job, name) for name in names.split()}

    handle = job.enqueue(1)
    co.work(until_empty=True)
    row = sql.execute("select * from coordinator.history where resource = 'gpu'").fetchone()
    assert handle.result() == {
        "id": handle.id,
        "task": "job",
        "args": {"n": 1},
        "attempt": 1,
        "token": row.token,
        "resource": "gpu",
        "tenant": "acme",
        "slot": 0,
        "slots": [0, 1],
        "also": {"one": [0]},
        "lost": False,
        "stopping": False,
    }
    assert (row.input_tokens, row.output_tokens, row.usage["images"]) == (7, 3, 1)


def test_a_result_is_sent_again_until_a_fenced_transaction_ends(co, working, connect):
    conn, returned = connect(autocommit=False), threading.Event()
    co.after_job(lambda job, outcome: returned.set())

    @co.task
    def fenced():
        current_job().assert_fence(conn)
        return "kept"

    other = co.task(name="other")(lambda: "meanwhile")
    job = fenced.enqueue()
    with working():
        wait_until(returned.is_set)
        assert other.enqueue().result(30) == "meanwhile"
        assert co.inspect(job.id).status == "admitted"
        conn.commit()
        assert job.result(30) == "kept"


def test_log_records_name_the_job(co, caplog):
    @co.task(max_attempts=1)
    def job():
        logging.getLogger("app").warning("working")
        raise ValueError("boom")

    caplog.handler.addFilter(log_filter := JobLogFilter())
    handle = job.enqueue()
    co.work(until_empty=True)
    caplog.handler.removeFilter(log_filter)
    own, failure = (record for record in caplog.records if record.job_id == handle.id)
    assert (own.message, own.job_task, own.job_attempt) == ("working", "job", 1)
    assert failure.message == f"job {handle.id} (job), attempt 1, failed for good: ValueError: boom"
