import contextvars
import threading

import pytest

from coordinator import current_job
from coordinator.errors import JobFailed, PermanentFailure

request = contextvars.ContextVar("request", default=None)


def test_order_of_hooks(co):
    calls = []
    for name in "ab":
        co.on_startup(lambda name=name: calls.append(f"startup {name}"))
        co.before_job(lambda job, name=name: calls.append(f"before {name}"))
        co.after_job(lambda job, outcome, name=name: calls.append(f"{outcome.result} {name}"))
        co.on_shutdown(lambda name=name: calls.append(f"shutdown {name}"))
    co.task(name="job")(lambda: "result").enqueue()
    co.work(until_empty=True)
    assert ", ".join(calls) == (
        "startup a, startup b, before a, before b, result b, result a, shutdown b, shutdown a"
    )


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_hooks_share_the_handlers_thread_and_context(co, kind):
    threads, found_set = [], []

    @co.before_job
    async def set_request(job):
        found_set.append(request.get())
        request.set(job.id)

    co.before_job(lambda job: threads.append(threading.get_ident()))
    co.after_job(lambda job, outcome: threads.append(threading.get_ident()))

    def plain():
        threads.append(threading.get_ident())
        return request.get() == current_job().id

    async def awaited():
        return plain()

    jobs = co.task(plain if kind == "plain" else awaited).enqueue_many([{}, {}])
    co.work(concurrency=1, until_empty=True)
    assert [job.result() for job in jobs] == [True, True]
    assert found_set == [None, None]
    assert len(threads) == 6
    assert len(set(threads)) == 1
    assert (threads[0] == threading.get_ident()) == (kind == "async")


def test_a_before_hook_can_fail_the_job_and_an_after_hook_cannot(co):
    states = []

    @co.before_job
    def guard(job):
        if job.tenant == "banned":
            raise PermanentFailure("banned")

    @co.after_job
    def broken(job, outcome):
        states.append(outcome.state)
        raise SystemExit

    task = co.task(name="job")(lambda: "ran")
    banned, allowed = task.options(tenant="banned").enqueue(), task.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="banned"):
        banned.result()
    assert allowed.result() == "ran"
    assert sorted(states) == ["completed", "failed"]


def test_a_failed_startup_hook_takes_no_job(co):
    co.on_startup(lambda: 1 / 0)
    job = co.task(name="job")(lambda: None).enqueue()
    with pytest.raises(ZeroDivisionError):
        co.work()
    assert co.inspect(job.id).status == "queued"
