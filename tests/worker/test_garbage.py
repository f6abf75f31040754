"""A failed job's objects are released before its slot is."""

import asyncio
import contextlib
import gc
import logging
import weakref

import pytest

from coordinator import current_job

made = []


class Tensor:
    def __init__(self):
        made.append(weakref.ref(self))


def alive():
    return sum(reference() is not None for reference in made)


@pytest.fixture(autouse=True)
def no_later_collection():
    made.clear()
    gc.disable()
    yield
    gc.enable()


def train(*_):
    tensor = Tensor()
    raise RuntimeError(f"no memory for {tensor}")


def keeps_the_error():
    try:
        train()
    except RuntimeError as error:
        kept = error
    raise ValueError from kept


def logs_it():
    try:
        train()
    except RuntimeError as error:
        assert "tensor" in error.__traceback__.tb_next.tb_frame.f_locals  # noqa: PT017 (as Sentry)
        logging.getLogger("app").exception("failed")  # pytest keeps the record
        raise


def in_a_cycle(generation=None):
    model = Tensor()
    model.itself = model
    if generation is not None:
        gc.collect(generation)  # as a long job's objects grow old
    raise RuntimeError


async def in_a_group():
    async def part():
        train()

    async with asyncio.TaskGroup() as group:
        group.create_task(part())


async def out_of_time():
    tensor = Tensor()
    await asyncio.sleep(600, tensor)


FAILURES = {
    "chain": keeps_the_error,
    "log record": logs_it,
    "cycle": in_a_cycle,
    "older cycle": lambda: in_a_cycle(0),
    "oldest cycle": lambda: in_a_cycle(1),
    "step": lambda: current_job().step("train", train),
    "async step": lambda: current_job().astep("train", train),
    "receipt": lambda: current_job().step("train", train, key=current_job().id),
    "map": lambda: current_job().map(train, [1, 2]),
    "children's arguments": lambda: current_job().fan_out("all", "job", map(train, [1])),
    "thread": lambda: asyncio.to_thread(train),
    "group": in_a_group,
    "time limit": out_of_time,
}


@pytest.mark.parametrize("resource", ["one", "default"])
def test_the_next_job_finds_nothing_of_a_failed_one(co, resource):
    found = {}

    @co.task(resource=resource, max_attempts=1)
    def job(name: str):
        return FAILURES[name]()

    @co.task(resource=resource)
    def look(name: str):
        found[name] = bool(made), alive()
        made.clear()

    for name in FAILURES:
        job.options(timeout=0.3 if name == "time limit" else None).enqueue(name)
        look.enqueue(name)
    co.work(1, until_empty=True)
    assert found == dict.fromkeys(FAILURES, (True, 0))


@pytest.mark.parametrize("hook", ["before_job", "after_job"])
def test_nor_of_a_failed_hook(co, hook):
    found = []
    getattr(co, hook)(lambda *_: (found.append(alive()), train()))
    co.task(name="job", max_attempts=1)(lambda: None).enqueue_many([{}] * 2)
    co.work(1, until_empty=True)
    assert (found, alive()) == ([0, 0], 0)


def test_a_coroutine_that_passed_its_error_on_is_left_running(co):
    """As a client's connection does, which serves all jobs."""
    requests, servers = asyncio.Queue(), []

    async def serve():
        while answer := await requests.get():
            try:
                train()
            except RuntimeError as error:
                answer.set_exception(error)

    co.on_startup(lambda: servers.append(asyncio.create_task(serve())))

    @co.task(max_attempts=1, timeout=20)
    async def job():
        requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        await answer

    jobs = job.enqueue_many([{}] * 2)
    co.work(1, until_empty=True)
    assert ["no memory" in each.wait().error for each in jobs] == [True, True]
    assert alive() == 0


@pytest.mark.parametrize("name", ["step", "receipt", "map"])
def test_a_handler_that_catches_the_failure_has_the_memory_back(co, name):
    @co.task
    def job():
        with contextlib.suppress(RuntimeError):
            FAILURES[name]()
        return bool(made), alive()

    handle = job.enqueue()
    co.work(until_empty=True)
    assert handle.result() == [True, 0]
