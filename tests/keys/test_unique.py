"""Unique and debounced jobs, in SQL."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.types.json import Jsonb

from tests.trees.kernel import Kernel, refused


def enqueue(kernel, n=0, call_id=None, idempotency_key=None, **options):
    options = {"unique_key": "k"} | options
    ids = {"call_id": call_id, "idempotency_key": idempotency_key}
    return kernel.call("enqueue", task="a", args={"n": n}, options=options, **ids).enqueue


def history(kernel, columns):
    query = f"select {columns} from coordinator.history order by id, attempt"
    return [tuple(row) for row in kernel.conn.execute(query)]


def test_a_key_finds_the_waiting_job_and_is_free_once_that_starts(kernel, clock):
    first = enqueue(kernel, 1, backoff=100)
    assert enqueue(kernel, 2) == first
    others = {
        enqueue(kernel, tenant="t", delay=1000),
        kernel.enqueue("b", unique_key="k"),
        kernel.enqueue("a", "one", unique_key="k", delay=1000),
    }
    assert len(others - {first}) == 3
    job = kernel.run("a", want=5)
    assert job.args == {"n": 1}
    second = enqueue(kernel, 3)
    kernel.end(job, "failed")  # it waits again, but has started
    assert enqueue(kernel) == second != first
    kernel.end(kernel.run("a", want=5))
    assert history(kernel, "id, unique_key, merged") == [(first, "k", 1), (second, "k", 1)]
    clock.advance(7200)
    kernel.call("maintain")
    assert kernel.count("_unique") == 3  # those that still wait


@pytest.mark.parametrize("isolation", ["READ_COMMITTED", "REPEATABLE_READ"])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_enqueue_that_commits_after_its_job_started_is_followed_by_a_run(
    kernel, connect, isolation, ending
):
    first = enqueue(kernel, 1)
    slow = [Kernel(connect(autocommit=False)) for _ in range(3)]
    for n, each in enumerate(slow, 2):
        each.conn.isolation_level = psycopg.IsolationLevel[isolation]
        assert enqueue(each, n) == first
    kernel.end(kernel.run("a"))  # they hold nothing up
    for each in slow:
        getattr(each.conn, ending)()
        kernel.call("recover")
    following = kernel.take("a", want=5)
    assert [job.args for job in following] == ([{"n": 2}] if ending == "commit" else [])
    for job in following:
        kernel.end(job)
        assert history(kernel, "follows, merged")[-1] == (first, 2)
    assert (kernel.left_over(), kernel.count("_merge")) == ({}, 0)


def test_a_turn_does_not_wait_for_a_transaction_that_is_making_the_next_job(kernel, connect):
    enqueue(kernel)
    merged, maker = Kernel(connect(autocommit=False)), Kernel(connect(autocommit=False))
    enqueue(merged, 1)
    kernel.end(kernel.run("a"))
    enqueue(maker, 2)
    merged.conn.commit()
    kernel.conn.execute("set lock_timeout = '1s'")
    assert kernel.run("a").args == {"n": 1}


def test_enqueues_at_the_same_moment_get_one_job(kernel, connect):
    callers = [Kernel(connect()) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for key in "abcde":
            assert len(set(pool.map(lambda each, k=key: enqueue(each, unique_key=k), callers))) == 1
    assert len(kernel.take("a", want=30)) == 5


def test_debouncing_waits_for_quiet_and_the_latest_arguments_win(kernel, clock):
    job = enqueue(kernel, 1, debounce=30)
    for n in (2, 3):
        clock.advance(29)
        assert kernel.take("a") == []
        assert enqueue(kernel, n, debounce=30) == job
    clock.advance(29)
    assert kernel.take("a") == []
    assert kernel.call("why", id=job).reason.startswith("it is debounced, and runs at")
    clock.advance(1)
    kernel.end(running := kernel.run("a"))
    assert running.args == {"n": 3}
    assert kernel.left_over() == {}


def test_max_debounce_bounds_the_wait(kernel, clock):
    for n in range(4):
        assert kernel.take("a") == []
        enqueue(kernel, n, debounce=30, max_debounce=70)
        clock.advance(20 if n < 3 else 10)
    assert kernel.run("a").args == {"n": 3}


def test_a_late_commit_does_not_undo_later_arguments(kernel, connect):
    enqueue(kernel, 1, debounce=0)
    slow = Kernel(connect(autocommit=False))
    enqueue(slow, 2, debounce=0)
    enqueue(kernel, 3, debounce=0)
    kernel.call("recover")
    slow.conn.commit()
    assert kernel.run("a", want=2).args == {"n": 3}


def test_a_merge_brings_a_later_job_forward_and_keeps_it_from_expiring(kernel, clock):
    job = enqueue(kernel, delay=7 * 86400, queue_timeout=5)
    assert enqueue(kernel) == job
    clock.advance(8 * 86400)
    kernel.call("recover")
    assert kernel.run("a").id == job
    job = enqueue(kernel, delay=7 * 86400)
    enqueue(kernel)
    assert kernel.run("a").id == job


@pytest.mark.parametrize("turns_between", [False, True])
def test_each_merged_enqueue_counts_whichever_a_turn_sees_together(kernel, clock, turns_between):
    for n, options in enumerate([{"queue_timeout": 5}, {"queue_timeout": 5}, {}]):
        job = enqueue(kernel, n, **options)
        if turns_between:
            kernel.call("recover")
    clock.advance(60)
    assert kernel.run("a").id == job


def test_a_merge_into_a_runners_job_brings_the_service(kernel):
    for _ in range(2):
        enqueue(kernel, labels=["linux"])
        kernel.call("advance_runner_jobs")
    assert kernel.conn.execute("select merged from coordinator.queue").fetchall() == [(1,)]


def test_a_merged_job_keeps_its_place_under_a_serial_key(kernel, clock):
    holder = kernel.start("a", serial_key="s")
    job = enqueue(kernel, 1, serial_key="s", debounce=10)
    enqueue(kernel, 2, serial_key="s", debounce=10)
    clock.advance(10)
    assert kernel.take("a") == []
    kernel.end(holder)
    kernel.end(running := kernel.run("a"))
    assert (running.id, running.args, kernel.left_over()) == (job, {"n": 2}, {})


def test_cancelling_a_job_cancels_what_was_merged_into_it(kernel):
    job = enqueue(kernel)
    enqueue(kernel)
    kernel.call("cancel", id=job)
    assert kernel.left_over() == {}


def test_cancelling_a_retry_leaves_an_enqueue_that_committed_after_the_start(kernel, connect):
    job, slow = enqueue(kernel, 1, backoff=100), Kernel(connect(autocommit=False))
    enqueue(slow, 2)
    kernel.end(kernel.run("a"), "failed")
    slow.conn.commit()
    kernel.call("cancel", id=job)
    assert kernel.run("a").args == {"n": 2}


@pytest.mark.parametrize("repeat", [{"call_id": uuid.UUID(int=1)}, {"idempotency_key": "i"}])
def test_a_repeated_call_gets_the_same_job_and_adds_no_run(kernel, repeat):
    job = enqueue(kernel)
    assert enqueue(kernel, **repeat) == job
    kernel.end(kernel.run("a"))
    assert enqueue(kernel, **repeat) == job
    assert kernel.left_over() == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unique_key": "k" * 256}, "unique_key must be text of 1 to 255 characters"),
        ({"debounce": 5}, "debounce needs a unique_key"),
        ({"unique_key": "k", "max_debounce": 5}, "max_debounce needs a debounce"),
        ({"unique_key": "k", "debounce": 9, "max_debounce": 5}, "less than the debounce of 9 s"),
        ({"unique_key": "k", "depends_on": [1]}, "cannot have depends_on"),
    ],
)
def test_bad_options_are_refused(kernel, options, message):
    with refused("22023", message):
        kernel.enqueue("a", **options)


def test_a_key_is_refused_where_it_would_swallow_other_jobs(kernel):
    with refused("22023", "enqueued alone"):
        kernel.call("enqueue_many", task="a", args=Jsonb([{}, {}]), options={"unique_key": "k"})
    with refused("22023", "enqueued alone"):
        kernel.spawn(kernel.start("root"), "child", "a", unique_key="k")


def test_a_schedule_waits_aside_for_a_transaction_that_has_its_key(kernel, co, connect, clock):
    co.set_schedule("s", "@hourly", "a", unique_key="k")
    maker = Kernel(connect(autocommit=False))
    job = enqueue(maker)
    clock.advance(3600)
    kernel.call("maintain")
    maker.conn.commit()
    clock.advance(2)
    kernel.call("maintain")
    assert (co.schedule("s").runs, kernel.run("a", want=2).id) == (1, job)
