import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest

from coordinator import (
    ClientClosed,
    Coordinator,
    InvalidArgument,
    JobCancelled,
    JobExpired,
    JobFailed,
    JobInterrupted,
    JobTimedOut,
    TooLarge,
    UnknownRequest,
)
from tests.support import wait_until


def test_arguments_and_names_arrive_as_they_were(co, finish):
    args = {"text": "'\"\\u0000 %s $1 é 😀\n", "nested": [None, True, 2**70, 0.1, {"": {}}]}
    name = 'it\'s "odd", {a} \\ %s; --'
    co.enqueue("t", args, tenant=name)
    job = finish()
    assert (job["args"], job["tenant"]) == (args, name)

    keys = [name, "NULL", None]
    co.enqueue_many("t", [args] * 3, idempotency_keys=keys)
    assert [(e.args, e.idempotency_key) for e in co.queue()] == [(args, key) for key in keys]


def test_times_are_seconds_timedeltas_or_aware_datetimes(co, clock):
    soon = clock.now + timedelta(minutes=1)
    for when in [{"delay": 60}, {"delay": timedelta(minutes=1)}, {"run_at": soon}]:
        co.enqueue("t", **when)
    assert [entry.ready_at for entry in co.queue()] == [soon] * 3
    with pytest.raises(InvalidArgument, match="time zone"):
        co.enqueue("t", run_at=datetime.now(UTC).replace(tzinfo=None))


def test_a_result_comes_by_notification(client, proxy, finish, meanwhile, no_safety_poll):
    co = client(proxy.dsn)
    job = co.enqueue("t")
    with pytest.raises(TimeoutError, match=f"job {job.id}"):
        job.result(timeout=0)
    wait_until(lambda: co.health().listening)

    before = proxy.calls("watch")
    result = meanwhile(co.job(job.id).result)
    wait_until(lambda: proxy.calls("watch") > before)
    finish(result={"pages": None})
    assert result.result(30) == job.result() == {"pages": None}
    assert co.health().awaited_jobs == 0


def test_a_result_waits_through_retries(co, finish, meanwhile):
    result = meanwhile(co.enqueue("t", backoff=0).result)
    finish(state="failed", error="once")
    finish(result=2)
    assert result.result(30) == 2


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        ({"state": "failed", "error": "boom", "result": 3}, JobFailed),
        ({"state": "failed", "cause": "timeout", "error": "boom"}, JobTimedOut),
        ({"state": "interrupted", "error": "boom"}, JobInterrupted),
        ({"state": "cancelled", "error": "boom"}, JobCancelled),
    ],
)
def test_each_way_to_fail_has_its_error(other, finish, outcome, kind):
    job = other.enqueue("t", max_attempts=1)
    finish(**outcome)
    with pytest.raises(JobFailed, match="boom") as caught:
        job.result()
    error = caught.value
    assert (type(error), error.id, error.state) == (kind, job.id, outcome["state"])
    assert error.result == job.wait().result == outcome.get("result")


def test_a_job_that_never_starts(co, clock):
    cancelled, late = co.enqueue("t"), co.enqueue("t", queue_timeout=1)
    assert cancelled.status().status == cancelled.why().status == "queued"
    assert cancelled.cancel().status == "cancelled"
    clock.advance(2)
    co.recover()
    for job, kind in [(cancelled, JobCancelled), (late, JobExpired), (co.job(99), UnknownRequest)]:
        with pytest.raises(kind):
            job.result(timeout=30)
    assert cancelled.retry().status == "queued"


def test_many_results_in_order_or_as_they_end(co, finish):
    low = co.enqueue("t", priority=-100)
    many = co.enqueue_many("t", [{"n": 1}, {"n": 2}], max_attempts=1)
    jobs = co.jobs([low.id, *many.ids])
    ending = jobs.as_completed(timeout=30)

    finish(result="a")
    assert next(ending).id == many[0].id
    finish(state="failed", error="b")
    assert next(ending).error == "b"
    with pytest.raises(JobFailed):
        jobs.results()
    finish(result="c")
    assert [ended.id for ended in ending] == [low.id]
    c, a, b = jobs.results(return_exceptions=True)
    assert (a, b.error, c) == ("a", "b", "c")


def test_closing_wakes_those_who_wait_for_results(co, meanwhile):
    result = meanwhile(co.enqueue("t").result)
    wait_until(lambda: co.health().awaited_jobs)
    co.close()
    assert isinstance(result.exception(30), ClientClosed)


def test_bulk_enqueue_pages_by_count_and_by_bytes(client, proxy, sql):
    co = client(proxy.dsn)
    assert co.enqueue_many("t", []).ids == []
    jobs = co.enqueue_many("t", [{"n": n} for n in range(10_001)])
    assert proxy.calls("enqueue_many") == 2
    stored = sql.execute("select id, (args ->> 'n')::int from coordinator.queue order by position")
    assert stored.fetchall() == list(zip(jobs.ids, range(10_001), strict=True))

    assert len(co.enqueue_many("t", [{"text": "x" * 1_000_000}] * 5)) == 5
    assert proxy.calls("enqueue_many") == 4


@pytest.mark.large
def test_bulk_enqueue_reads_an_iterator_a_page_at_a_time(other):
    def reusing_one_dict():
        args = {"text": "x" * 500_000}
        for args["n"] in range(100):
            yield args

    tracemalloc.start()
    jobs = other.enqueue_many("t", reusing_one_dict())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 30e6
    assert [other.queue(id=jobs.ids[n])[0].args["n"] for n in (0, 99)] == [0, 99]


def test_a_bad_item_in_a_list_enqueues_nothing_and_in_an_iterator_says_how_far_it_got(other):
    items = [{}] * 10_001 + [{"path": object()}]
    with pytest.raises(InvalidArgument, match=r"index 10001.*object"):
        other.enqueue_many("t", items)
    assert other.resource("default").queued == 0

    with pytest.raises(InvalidArgument, match="index 10001") as caught:
        other.enqueue_many("t", iter(items))
    assert len(caught.value.enqueued) == other.resource("default").queued == 10_000


def circular():
    value = []
    value.append(value)
    return {"a": value}


@pytest.mark.parametrize(
    ("args", "kind", "cause"),
    [
        ({"a": {1, 2}}, InvalidArgument, "set"),
        ({"a": b"bytes"}, InvalidArgument, "bytes"),
        ({"a": float("nan")}, InvalidArgument, "float"),
        ({"a": "nul\0"}, InvalidArgument, "NUL"),
        ({"a": "back\\\0"}, InvalidArgument, "NUL"),
        ({"a": "\udc80"}, InvalidArgument, "Unicode"),
        (circular(), InvalidArgument, "circular"),
        ([1, 2], InvalidArgument, "must be a dict"),
        ({"a": "é" * 600_000}, TooLarge, "1,048,576"),
    ],
)
def test_arguments_that_cannot_be_stored_are_refused_before_anything_is_sent(args, kind, cause):
    co = Coordinator("postgresql:///never-reached?host=/nonexistent")
    for enqueue in (lambda: co.enqueue("t", args), lambda: co.enqueue_many("t", [{}, args])):
        with pytest.raises(kind, match=cause) as caught:
            enqueue()
        assert "\n" not in str(caught.value)


def test_misuse_of_bulk_enqueue_is_named(other):
    for args, options, cause in [
        ({"n": 1}, {}, "iterable of dicts"),
        ([{}], {"idempotency_key": "k"}, "idempotency_keys"),
        ([{}, {}], {"idempotency_keys": ["k"]}, "fewer"),
        ([{}], {"idempotency_keys": ["k", "l"]}, "more"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            other.enqueue_many("t", args, **options)
    assert other.queue() == []
