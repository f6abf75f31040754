from datetime import UTC, datetime, timedelta

import pytest

from coordinator import InvalidArgument, JobError, UnknownResource, current_job


def test_cancel_takes_all_that_match_and_nothing_else(co):
    co.register_resource("gpu", capacity=1)
    held = co.acquire("gpu", tenant="acme")
    co.enqueue_many("a", [{}] * 450, tenant="acme")
    co.enqueue("a", resource="gpu", tenant="acme", delay=3600)
    kept = [
        co.enqueue("a"),
        co.enqueue("a", tenant="other", metadata={"run": 7, "by": "me"}),
        co.enqueue("b", tenant="acme"),
    ]
    assert co.cancel_where(task="a", tenant="acme", dry_run=True) == 451
    assert co.cancel_where(task="a", tenant=["acme", "none"]) == 451
    assert sorted(entry.id for entry in co.queue()) == [job.id for job in kept]
    assert co.cancel_where(tenant=[]) == 0
    assert co.cancel_where(since=datetime.now(UTC) + timedelta(hours=1)) == 0
    assert co.cancel_where(metadata={"run": 7}) == 1
    assert co.cancel_where(resource="gpu", state="waiting") == 0
    assert co.cancel_where(resource="gpu") == 1
    assert co.inspect(held.id).cancel_requested
    held.release()
    assert co.cancel_where(all=True) == 2


@pytest.mark.large
def test_retry_takes_each_jobs_last_ending_once(co):
    @co.task(max_attempts=2, backoff=0)
    async def work(good_from: int):
        if current_job().attempt < good_from:
            raise JobError("no", cause=f"needs {good_from}")

    work.enqueue_many([{"good_from": 3}] * 230)
    work.enqueue_many([{"good_from": n} for n in (1, 2, 9)])
    work.enqueue(1).cancel()
    co.work(100, until_empty=True)
    assert co.retry_where(all=True, dry_run=True) == 231
    assert co.retry_where(task="work", until="2001-01-01T00:00:00Z") == 0
    assert co.retry_where(cause="needs 3") == 230
    assert co.retry_where(cause="needs 3") == 0
    co.work(100, until_empty=True)
    assert co.resource("default").completed == 232
    assert co.retry_where(task="work") == 1
    assert co.retry_where(state="cancelled") == 1


def test_bad_filters_are_refused(co):
    co.enqueue("a")
    for cause, where in {
        "filter is empty": {"tenant": None, "all": False, "metadata": {}},
        "unknown filter": {"tennant": "x"},
        "unknown resource": {"resource": "nope"},
        "among waiting, running": {"state": "failed"},
        "text or a list": {"task": 5},
        "since must be an ISO 8601 time": {"since": "yesterday"},
    }.items():
        with pytest.raises((InvalidArgument, UnknownResource), match=cause):
            co.cancel_where(**where)
    assert len(co.queue()) == 1
