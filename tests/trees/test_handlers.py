import asyncio
import contextlib
import os
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import InvalidArgument, JobCancelled, JobFailed, current_job
from tests.support import wait_until


def states(sql, job):
    query = "select state from coordinator.history where id = %s order by attempt"
    return [row.state for row in sql.execute(query, [job.id])]


@pytest.fixture
def square(co):
    @co.task(resource="one", max_attempts=1)
    def square(n: int) -> int:
        if n < 0:
            raise ValueError("negative")
        return n * n

    return square


@pytest.mark.parametrize(
    ("style", "count"),
    [("fan_out", 100), ("spawn", 100)]
    + [pytest.param(style, 1000, marks=pytest.mark.slow) for style in ("fan_out", "spawn")],
)
def test_a_parent_of_many_finishes_on_one_slot_with_one_replay(co, sql, square, style, count):
    @co.task(resource="one", max_attempts=1)
    def parent() -> int:
        job = current_job()
        if style == "fan_out":
            return sum(job.fan_out("all", square, ({"n": n} for n in range(count))).results())
        children = [job.spawn(f"n{n}", square, {"n": n}) for n in range(count)]
        return sum(child.result() for child in children)

    job = parent.enqueue()
    co.work(concurrency=1, until_empty=True)
    assert job.result() == sum(n * n for n in range(count))
    assert states(sql, job) == ["suspended", "completed"]
    assert co.resource("one").completed == count + 1


def test_an_async_parent_replays_its_steps(co, sql, square):
    ran = []

    async def numbers():
        ran.append("numbers")
        for n in (1, -1, 3):
            yield {"n": n}

    @co.task(resource="one", max_attempts=1)  # so no child can end before it waits
    async def parent() -> list[object]:
        job = current_job()
        n = await job.astep("choose", lambda: ran.append("step") or 5)
        single, many = await asyncio.gather(
            job.aspawn("one", square, {"n": n}), job.afan_out("many", square, numbers())
        )
        none = await job.afan_out("none", "square", [])
        async with asyncio.TaskGroup() as group:  # which wraps the exception that suspends
            first = group.create_task(single.aresult())
        await job.asuspend("past", datetime.now(UTC) - timedelta(days=1))
        results = [each async for each in many.aresults(return_exceptions=True)]
        assert isinstance(results[1], JobFailed)
        return [first.result(), results[::2], len(many), await job.agather([none, single])]

    job = parent.enqueue()
    co.work(until_empty=True)
    assert job.result() == [25, [1, 9], 3, [[], 25]]
    assert ran == ["step", "numbers"]
    assert "suspended" in states(sql, job)


@pytest.mark.slow
def test_a_parent_in_a_child_process(co, dsn, request):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.trees.app"],
        cwd=request.config.rootpath,
        env=os.environ | {"COORDINATOR_DSN": dsn},
    )
    assert output == b"True 14\n"


def test_a_broken_fan_out_resumes_in_pages_bounded_by_bytes(co, sql):
    @co.task
    def measure(text: str) -> int:
        return len(text)

    def texts(attempt):
        for n in range(7):
            if (attempt, n) == (1, 6):
                raise OSError("the source went away")
            yield {"text": "é" * (450_000 + n)}

    @co.task(backoff=0)
    def parent() -> list[int]:
        job = current_job()
        return list(job.fan_out("texts", measure, texts(job.attempt)).results())

    job = parent.enqueue()
    co.work(until_empty=True)
    assert job.result() == [450_000 + n for n in range(7)]
    pages = sql.execute("select cardinality(ids) from coordinator._spawn order by first_index")
    assert [size for (size,) in pages] == [4, 3]


def test_mistakes_fail_the_parent_with_the_cause_and_leave_its_children(co, sql, square):
    mistakes = {
        "already used the spawn key 'good'": lambda job: job.spawn("good", square, {"n": 2}),
        "already used the sleep key": lambda job: [job.suspend("z", 0) for _ in range(2)],
        "among its own ancestors": lambda job: job.spawn("me", "parent"),
        "child job .* failed: ValueError": lambda job: job.spawn("x", square, {"n": -1}).result(),
    }
    retried = {
        "item 1 of 'x': .*n": lambda job: job.fan_out("x", square, [{"n": 1}, {"n": "?"}]),
        "must be an iterable of dicts": lambda job: job.fan_out("x", square, {"n": 1}),
        "only for what its own spawn": lambda job: job.gather([5]),
        "needs a time zone": lambda job: job.suspend("z", datetime.fromisoformat("2030-01-01")),
        "0 seconds to 100 years": lambda job: job.suspend("z", float("inf")),
    }

    @co.task(max_attempts=2, backoff=0, tree_budget={"children": 3, "credits": 3})
    def parent(mistake: str) -> None:
        current_job().spawn("good", square, {"n": 2})
        (mistakes | retried)[mistake](current_job())

    jobs = {mistake: parent.enqueue(mistake) for mistake in mistakes | retried}
    co.work(until_empty=True)
    for mistake, job in jobs.items():
        with pytest.raises(JobFailed, match=mistake):
            job.result()
        assert states(sql, job).count("failed") == (2 if mistake in retried else 1), mistake
        assert co.tree(job.id)[1].state == "completed"


def test_a_declared_budget_binds_a_root_enqueued_by_name_until_it_is_raised(co, square):
    @co.task(tree_budget={"children": 2, "credits": 1})
    def parent() -> list[int]:
        job = current_job()
        job.charge(credits=1, key="once")
        return job.gather([job.spawn(f"n{n}", square, {"n": n}) for n in range(3)])

    job = co.enqueue("parent")
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="children left: 2 of 2") as failure:
        job.result()
    assert failure.value.cause == "budget"
    with pytest.raises(InvalidArgument, match=f"that of job {job.id}"):
        co.set_tree_budget(co.tree(job.id)[1].job, {"children": 3})
    co.set_tree_budget(job.id, {"children": None})
    co.retry(job.id)
    co.work(until_empty=True)
    assert job.result() == [0, 1, 4]


def test_a_swallowed_suspension_stands_and_cancellation_reaches_a_running_child(co):
    started = threading.Event()

    @co.task(resource="other")
    def endless() -> None:
        job = current_job()
        assert (job.parent, job.root, job.depth) == (root.id, root.id, 1)
        started.set()
        job.sleep(100)

    @co.task(resource="one")
    def parent() -> str:
        with contextlib.suppress(BaseException):
            current_job().spawn("a", endless).wait()
        return "too soon"

    root = parent.enqueue()
    follower = co.enqueue("endless", depends_on=root)
    worker = threading.Thread(target=co.work, kwargs={"until_empty": True})
    worker.start()
    try:
        assert started.wait(60)
        wait_until(lambda: co.tree(root.id)[0].state == "suspended")
    finally:
        root.cancel()
        worker.join()
    assert [node.state for node in co.tree(root.id)] == ["cancelled", "cancelled"]
    with pytest.raises(JobCancelled, match=f"depends on {root.id}"):
        follower.result()
