"""An exception group is judged by what is in it, and whatever can be awaited is awaited."""

import asyncio
import contextvars
import functools
import threading

import pytest

from coordinator import Backpressure, JobError, JobFailed, PermanentFailure, current_job
from tests.support import wait_until

FAILED, REFUSED = ("failed", "error"), ("interrupted", "backpressure")
COMPLETED, SUSPENDED = ("completed", None), ("suspended", None)


def group(*errors):
    return BaseExceptionGroup("several", errors)


GROUPS = {
    "one": (lambda: group(ValueError("bad")), [FAILED, COMPLETED], "ValueError: bad\n\n"),
    "own cause": (
        lambda: group(JobError("busy", cause="upstream")),
        [("failed", "upstream"), COMPLETED],
        "busy",
    ),
    "nested": (lambda: group(group(group(PermanentFailure("no")))), [FAILED], "no"),
    "mixed": (lambda: group(ValueError(), group(PermanentFailure("no"))), [FAILED], "no\n\n"),
    "refused": (
        lambda: group(Backpressure(0), group(Backpressure(0))),
        [REFUSED, COMPLETED],
        "the",
    ),
    "refused and unwound": (
        lambda: group(asyncio.CancelledError(), Backpressure(0)),
        [REFUSED, COMPLETED],
        "the provider",
    ),
    "refused and failed": (
        lambda: group(Backpressure(0), KeyError("k")),
        [FAILED, COMPLETED],
        "KeyError",
    ),
    "exit": (lambda: group(SystemExit(3)), [FAILED, COMPLETED], "SystemExit: 3"),
    "deep": (
        lambda: functools.reduce(lambda e, _: group(e), range(3000), PermanentFailure("no")),
        [FAILED],
        "no",
    ),
}


def raise_group(name: str):
    if current_job().attempt == 1:
        make, *_ = GROUPS[name]
        error = make()
        raise error


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_group_ends_the_attempt_as_its_leaves_would(co, sql, attempts, kind):
    async def awaited(name: str):
        raise_group(name)

    task = co.task(raise_group if kind == "plain" else awaited, backoff=0)
    jobs = {name: task.enqueue(name) for name in GROUPS}
    co.work(until_empty=True)
    query = "select id, error from coordinator.history where attempt = 1"
    first = dict(sql.execute(query).fetchall())
    errors = {name: first[job.id] for name, job in jobs.items()}
    for name, (_, history, start) in GROUPS.items():
        assert attempts(jobs[name]) == history, name
        assert errors[name].startswith(start), name
    assert "ValueError" in errors["mixed"]  # the rest is in the traceback


@pytest.mark.parametrize("beside", [Backpressure(1), ValueError()], ids=type)
def test_the_longest_retry_after_in_a_group_holds_the_rate_back(co, working, attempts, sql, beside):
    co.set_rate("one", "100/s")

    @co.task(resource="one")
    def job():
        raise group(beside, Backpressure(3600), Backpressure(2))

    handle = job.enqueue()
    with working():
        wait_until(lambda: attempts(handle))
    held = "select retry_at > now() + '50 minutes' from coordinator.rates"
    assert sql.execute(held).fetchall() == [(True,)]


def test_task_groups_suspend_and_pass_on_a_childs_failure(co, attempts):
    @co.task(max_attempts=1)
    def child(fails: bool):
        assert not fails

    @co.task(backoff=0)
    async def parent(fails: bool):
        children = [await current_job().aspawn(key, child, {"fails": fails}) for key in "ab"]
        async with asyncio.TaskGroup() as tasks:
            for each in children:
                tasks.create_task(each.aresult())

    good, bad = parent.enqueue(False), parent.enqueue(True)
    co.work(1, until_empty=True)
    assert (attempts(good), attempts(bad)) == ([SUSPENDED, COMPLETED], [SUSPENDED, FAILED])


def test_a_failure_for_good_does_not_wait_for_the_sleep_beside_it(co, attempts):
    @co.task
    def job():
        try:
            current_job().suspend("nap", 3600)
        except BaseException as suspension:
            raise group(suspension, PermanentFailure("no")) from None

    handle = job.enqueue()
    co.work(until_empty=True)
    assert attempts(handle) == [FAILED]


request = contextvars.ContextVar("request")


def passing_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        request.set("decorated")
        return function(*args, **kwargs)

    return wrapper


class Later:
    """Can be awaited, and is no coroutine."""

    def __init__(self, coroutine):
        self._coroutine = coroutine

    def __await__(self):
        return self._coroutine.__await__()


async def where(n: int = 0):
    await asyncio.sleep(0)
    return [current_job().task, threading.current_thread() is threading.main_thread()]


class Handler:
    async def __call__(self, n: int = 0):
        return await where()


async def forgets_to_await():
    return where()


def test_whatever_gives_an_awaitable_is_awaited_on_the_workers_loop(co):
    handlers = {
        "decorated": passing_through(where),
        "partial": functools.partial(passing_through(where), n=1),
        "object": Handler(),
        "partial of an object": functools.partial(Handler(), n=1),
        "awaitable": lambda: Later(where()),
        "twice": forgets_to_await,
    }
    jobs = [co.task(handler, name=name).enqueue() for name, handler in handlers.items()]
    co.work(until_empty=True)
    assert [job.result() for job in jobs] == [[name, True] for name in handlers]


def test_a_decorator_may_run_the_coroutine_itself(co):
    job = co.task(functools.wraps(where)(lambda: asyncio.run(where()))).enqueue()
    co.work(until_empty=True)
    assert job.result() == ["where", False]


def test_a_decorated_coroutine_has_its_decorators_context_and_is_cancelled(co):
    seen = []

    @co.task(timeout=0.3, max_attempts=1)
    @passing_through
    async def job():
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            seen.append(request.get())
            raise

    handle = job.enqueue()
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="time limit"):
        handle.result()
    assert seen == ["decorated"]


def test_hooks_that_give_an_awaitable(co):
    calls = []

    async def note(name):
        calls.append(name)

    for name in ("on_startup", "before_job", "after_job", "on_shutdown"):
        getattr(co, name)(lambda *_, name=name: Later(note(name)))
    co.task(name="job")(lambda: None).enqueue()
    co.work(until_empty=True)
    assert calls == ["on_startup", "before_job", "after_job", "on_shutdown"]


def test_map_tries_again_an_item_whose_group_was_only_refused(co):
    tries = []

    def call(item):
        tries.append(item)
        if len(tries) == 1:
            raise group(group(Backpressure(0)))
        return item

    @co.task(max_attempts=1)
    def job():
        return current_job().map(call, ["a"])

    handle = job.enqueue()
    co.work(until_empty=True)
    assert (handle.result(), tries) == (["a"], ["a", "a"])


def test_a_lease_reports_the_backpressure_in_a_group(co, sql):
    co.set_rate("one", "100/s")
    with pytest.raises(ExceptionGroup), co.acquire("one"):
        raise group(ValueError(), Backpressure(3600))
    assert sql.execute("select backpressures from coordinator.rates").fetchall() == [(1,)]


def test_a_shared_step_that_failed_for_good_in_a_group_is_not_done_again(co):
    tries = []

    def work():
        tries.append(current_job().id)
        raise group(ValueError(), PermanentFailure("no"))

    task = co.task(name="job")(lambda: current_job().step("work", work, key=1))
    first, _ = task.enqueue_many([{}] * 2)
    co.work(1, until_empty=True)
    assert tries == [first.id]
