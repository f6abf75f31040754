import asyncio
import json
import threading

import pytest

from coordinator import InvalidStep, JobError, JobFailed, LeaseLost, current_job
from tests.support import wait_until


def test_a_recorded_step_is_replayed_exactly_and_a_first_attempt_reads_nothing(co, sql, calls):
    ran, seen = [], []
    value = {"zebra": (1, 2), "a": 1e300, "b": 2.0, 'é\\"': None}

    @co.task(backoff=0)
    def work():
        job = current_job()
        seen.append(repr(job.step("value", lambda: ran.append("value") or value)))
        assert job.step("nothing", lambda: ran.append("nothing")) is None
        assert calls.count("recorded_steps") == job.attempt - 1
        assert len(sql.execute("select from coordinator.steps").fetchall()) == 2  # durable already
        return job.step("flaky", lambda: ran.append("flaky") or 1 // (job.attempt // 3))

    job = work.enqueue()
    co.work(until_empty=True)
    assert job.result(0) == 1
    assert ran == ["value", "nothing", "flaky", "flaky", "flaky"]
    assert seen == [repr(json.loads(json.dumps(value)))] * 3


def test_concurrent_steps_share_commits_and_one_read(co, calls):
    ran = []

    @co.task(backoff=0)
    async def work():
        async def square(n):
            ran.append(n)
            return n * n

        job = current_job()
        steps = (job.astep(f"square-{n}", lambda n=n: square(n)) for n in range(300))
        squares = await asyncio.gather(*steps)
        if job.attempt == 1:
            raise JobError("once more")
        return await job.astep("sum", lambda: sum(squares))

    job = work.enqueue()
    co.work(until_empty=True)
    assert job.result(0) == sum(n * n for n in range(300))
    assert sorted(ran) == list(range(300))
    assert calls.count("record_steps") < 150
    assert calls.count("recorded_steps") == 1


def test_large_results_are_replayed_one_by_one_and_survive_a_manual_retry(co, calls):
    ran = []

    @co.task(max_attempts=1)
    def work():
        job = current_job()
        parts = [job.step(f"{n}", lambda n=n: ran.append(n) or f"{n}" * 10**6) for n in range(10)]
        assert job.attempt == 2
        return "".join(part[-1] for part in parts)

    job = work.enqueue()
    co.work(until_empty=True)
    job.retry()
    co.work(until_empty=True)
    assert job.result(0) == "0123456789"
    assert ran == list(range(10))
    assert calls.count("recorded_steps") == 3


def nested(depth):
    return [nested(depth - 1)] if depth else 0


MISUSES = {
    "used twice": lambda job: [job.step("a", int), job.step("a", int)],
    "step 'a' cannot be stored as JSON: a value of type set": lambda job: job.step("a", set),
    "over the 1,048,576 limit": lambda job: job.step("a", lambda: "x" * 2**20),
    "nested too deeply": lambda job: job.step("a", lambda: nested(120)),
    "NUL": lambda job: job.step("a", lambda: "\0"),
    "1 to 255 printable characters": lambda job: job.step("", int),
    "needs a function": lambda job: job.step("a", 7),
    "astep": lambda job: job.step("a", lambda: asyncio.sleep(0)),
    "give a key": lambda job: job.step("a", int, force=True),
    "unknown option 'stale'": lambda job: job.step("a", int, key=1, stale=5),
    "the key of step 'a'": lambda job: job.step("a", int, key=object()),
    "limit is 100 levels": lambda job: job.step("a", lambda: nested(120), key=1),
}


def test_misuse_fails_its_own_job_at_once_with_the_cause(co):
    @co.task
    def work(case: str):
        return MISUSES[case](current_job()) if case else current_job().step("a", lambda: "fine")

    jobs = {case: work.enqueue(case) for case in MISUSES}
    healthy = work.enqueue("")
    co.work(20, until_empty=True)
    assert healthy.result(0) == "fine"
    for case, job in jobs.items():
        with pytest.raises(JobFailed, match=case):
            job.result(0)
        assert job.status().attempt == 1


def test_a_step_that_raised_may_be_tried_again_under_its_name(co):
    @co.task
    def work():
        with pytest.raises(ZeroDivisionError):
            current_job().step("a", lambda: 1 / 0)
        value = current_job().step("a", lambda: 5)
        with pytest.raises(InvalidStep):
            current_job().step("a", lambda: 6)
        return value

    job = work.enqueue()
    co.work(until_empty=True)
    assert job.result(0) == 5


def test_a_displaced_attempt_records_nothing_and_starts_no_further_step(co, sql):
    ran = []

    @co.task
    def work():
        job = current_job()
        if job.attempt == 1:
            query = "select coordinator.release(%s, %s, 'interrupted')"
            with pytest.raises(LeaseLost):
                job.step("a", lambda: bool(sql.execute(query, [job.id, job.token])))
            with pytest.raises(JobError, match="no further step"):
                job.step("b", lambda: ran.append("b"))
            ran.append("refused")
        return job.step("a", lambda: "second")

    job = work.enqueue()
    co.work(1, until_empty=True)
    assert (job.result(0), ran) == ("second", ["refused"])


def test_each_step_of_a_batch_is_fenced_by_itself(sql, hold):
    (a, a_token), (b, b_token) = hold(), hold()
    steps = [
        {"id": a, "token": a_token, "name": "x", "result": 1},
        {"id": b, "token": b_token - 1, "name": "x", "result": 2},
        {"id": a, "token": a_token, "name": "x", "result": 3},
        {"id": b, "token": b_token, "name": "", "result": 4},
    ]
    for _repeat in range(2):
        query = "select refused from coordinator.record_steps(%s)"
        [refused] = sql.execute(query, [json.dumps(steps)]).fetchone()
        statuses = {each["index"]: each["status"] for each in refused}
        assert statuses == {1: "lease_lost", 2: "duplicate", 3: "invalid"}
    assert sql.execute("select id, result from coordinator.steps").fetchall() == [(a, 1)]


def test_steps_are_pruned_only_once_their_job_is_forgotten(sql, hold, clock):
    live, ended = hold(), hold()
    for lease in (live, ended):
        sql.execute("select coordinator.record_step(%s, %s, 'a', '1')", lease)
        sql.execute("select coordinator.report_progress(%s, %s, 1)", lease)
        sql.execute("select coordinator.claim_receipt(%s, %s, 'a', '1')", lease)
    sql.execute("select coordinator.release(%s, %s)", ended)

    def kept_after(days):
        clock.advance(days * 86400)
        sql.execute("select coordinator.renew(%s, %s)", live)
        sql.execute("select coordinator.prune_history(); select coordinator.maintain()")
        return [
            sorted(row.id for row in sql.execute(f"select id from coordinator.{table}"))
            for table in ("steps", "receipts", "_progress")
        ]

    assert kept_after(29) == [[live[0], ended[0]], [live[0]], [live[0]]]
    assert kept_after(3) == [[live[0]], [], [live[0]]]


def test_progress_is_coalesced_and_shown_while_the_job_runs(co, sql, calls):
    seen = threading.Event()

    @co.task
    def work():
        with pytest.raises(ValueError, match="done must be a number"):
            current_job().progress(float("nan"))
        for done in range(3001):
            current_job().progress(done, 4000, f"page {done}\0")
        assert seen.wait(30)

    job = work.enqueue()
    worker = threading.Thread(target=co.work, kwargs={"until_empty": True})
    worker.start()
    try:
        wait_until(lambda: (job.status().progress or {}).get("done") == 3000)
        row = sql.execute("select id, fraction, message from coordinator.progress").fetchone()
    finally:
        seen.set()
        worker.join()
    assert row == (job.id, 0.75, "page 3000\\x00")
    assert job.wait(0).state == "completed"
    assert calls.count("report_progress") < 30
    assert sql.execute("select from coordinator.progress").fetchall() == []
