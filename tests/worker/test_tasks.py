import enum
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pydantic
import pytest

from coordinator import AsyncCoordinator, Coordinator, current_job
from coordinator.errors import (
    ConfigurationError,
    InvalidArgument,
    JobFailed,
    NoCurrentJob,
    UnknownResource,
)
from tests.support.command import run_inline


class Colour(enum.Enum):
    RED = "red"


class Page(pydantic.BaseModel, strict=True):
    made: datetime
    size: tuple[int, int]
    page_number: int = pydantic.Field(alias="pageNumber")


def test_a_task_is_still_a_function():
    @Coordinator().task
    def add(a: int, b: int = 1):
        """Adds."""
        return a + b

    assert (add(2), add.__doc__, add.name, add.resource) == (3, "Adds.", "add", "default")
    with pytest.raises(NoCurrentJob):
        current_job()


def test_arguments_arrive_as_their_annotations_say(co):
    received = []

    @co.task
    def take(path: Path, page: Page, colour: Colour, raw: bytes, tags: set[str], price: Decimal):
        received.append((path, page, colour, raw, tags, price))

    page = Page(made=datetime(2030, 1, 2, tzinfo=UTC), size=(3, 4), pageNumber=5)
    sent = (Path("a.pdf"), page, Colour.RED, b"text", {"x"}, Decimal("0.10"))
    take.enqueue(*sent)
    co.work(until_empty=True)
    assert received == [sent]


def test_defaults_apply_when_the_job_runs_and_extras_reach_kwargs(co):
    @co.task
    def take(day: date, self: int = 1, n: int = pydantic.Field(2, gt=0), *, json="j", **rest):
        return [day.year, self, n, json, rest]

    by_name = co.enqueue("take", {"day": "2030-01-02", "other": [1]})
    typed = take.enqueue(date(2031, 1, 1), self=5, args=6)
    co.work(until_empty=True)
    assert by_name.result() == [2030, 1, 2, "j", {"other": [1]}]
    assert typed.result() == [2031, 5, 2, "j", {"args": 6}]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {}, "count: Field required"),
        (("many",), {}, "count: Input should be a valid integer"),
        ((0,), {}, "count: Input should be greater than 0"),
        ((1,), {"colour": 1}, "colour: Extra inputs are not permitted"),
        ((1,), {"count": 1}, "count: given both by position and by name"),
        ((1, 2, 3), {}, "too many positional arguments"),
        ((1, object()), {}, "Unable to serialize"),
        ((1, float("nan")), {}, "cannot be stored"),
        ((1, b"\xff"), {}, "utf-8"),
        ((1, "a\0"), {}, "NUL"),
        ((1, "\ud800"), {}, "not valid Unicode"),
    ],
)
def test_bad_arguments_are_refused_before_they_are_enqueued(args, kwargs, message):
    @Coordinator("host=/nowhere").task
    def take(count: Annotated[int, pydantic.Field(gt=0)], anything=None):
        pass

    with pytest.raises(InvalidArgument, match=message):
        take.enqueue(*args, **kwargs)


def test_bad_arguments_by_name_fail_a_job_that_may_not_wait_for_a_deploy(co, attempts):
    @co.task(deploy_wait=0)
    def take(count: int):
        pytest.fail("ran")

    job = co.enqueue("take", {"count": "many"})
    co.work(until_empty=True)
    with pytest.raises(JobFailed, match="invalid arguments for task 'take': count: Input should"):
        job.result()
    assert attempts(job) == [("failed", "not_understood")]


def test_options_override_the_declaration_and_leave_it_alone(co, sql):
    @co.task(resource="one", tenant="acme", priority=3)
    def job():
        pass

    changed = job.options(tenant="other", resource="default").options(priority=4).enqueue()
    plain = job.enqueue()
    rows = sql.execute("select id, resource, tenant, priority from coordinator.queue order by id")
    assert list(rows) == [(changed.id, "default", "other", 4), (plain.id, "one", "acme", 3)]
    keyed = job.options(idempotency_key="k")
    assert keyed.enqueue().id == keyed.enqueue().id


def test_typed_enqueue_joins_the_callers_transaction(co, connect):
    @co.task
    def job():
        pass

    conn = connect(autocommit=False)
    job.options(conn=conn).enqueue()
    conn.rollback()
    kept = job.options(conn=conn).enqueue()
    conn.commit()
    assert conn.execute("select id from coordinator.queue").fetchall() == [(kept.id,)]


def test_bulk_enqueue(co):
    @co.task
    def square(n: int):
        return n * n

    jobs = square.enqueue_many({"n": n} for n in range(300))
    co.work(concurrency=250, until_empty=True)
    assert [job.result() for job in jobs][::50] == [n * n for n in range(0, 300, 50)]
    with pytest.raises(InvalidArgument, match="n: Field required"):
        square.enqueue_many([{"n": 1}, {}])


async def test_the_async_front(dsn):
    async with AsyncCoordinator(dsn) as co:

        @co.task(name="double", timeout=timedelta(minutes=1))
        async def twice(n: int):
            return 2 * n

        jobs = [await twice.aenqueue(1), *await twice.aenqueue_many([{"n": 2}])]
        await co.work(until_empty=True)
        assert [await job.result() for job in jobs] == [2, 4]
        assert await twice(3) == 6


def test_declarations_that_cannot_work_are_refused():
    co = Coordinator("host=/nowhere")

    def variadic(*paths):
        pass

    def generator():
        yield

    with pytest.raises(InvalidArgument, match="by position only"):
        co.task(variadic)
    with pytest.raises(InvalidArgument, match="generator"):
        co.task(generator)
    with pytest.raises(InvalidArgument, match="unknown option 'retries'"):
        co.task(retries=3)(lambda: None)
    with pytest.raises(InvalidArgument, match="name="):
        co.task("embed")
    with pytest.raises(ConfigurationError, match="no task"):
        co.work()

    @co.task
    def unresolved(thing: "Missing") -> "AlsoMissing":  # noqa: F821
        pass

    with pytest.raises(InvalidArgument, match="already declared"):
        co.task(name="unresolved")(lambda: None)
    with pytest.raises(ConfigurationError, match=r"task 'unresolved' .* 'Missing'"):
        co.work()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"concurrency": 0}, InvalidArgument, "concurrency"),
        ({"grace": -1}, InvalidArgument, "grace"),
        ({"resources": []}, InvalidArgument, "resources is empty"),
        ({"tasks": ["other"]}, InvalidArgument, "unknown task 'other'"),
        ({"resources": ["gpu"]}, UnknownResource, "gpu"),
        ({"processes": True}, ConfigurationError, "top level"),
    ],
)
def test_bad_worker_options(co, options, error, message):
    co.task(name="job")(lambda: None)
    with pytest.raises(error, match=message):
        co.work(**options)


def test_which_resources_and_tasks_a_worker_serves(co, sql):
    co.register_resource("other", capacity=1)
    ran = []
    for name in "ab":
        co.task(name=name, resource="one")(lambda: ran.append(current_job().resource))
    for resource in ("default", "one", "other"):
        co.enqueue("a", resource=resource)
    co.enqueue("b", resource="other")
    co.enqueue("undeclared")

    co.work(until_empty=True)
    assert sorted(ran) == ["default", "one"]
    co.work(until_empty=True, resources=["other"], tasks=["a"])
    assert ran[2:] == ["other"]
    left = sql.execute("select task from coordinator.queue order by id").fetchall()
    assert left == [("b",), ("undeclared",)]


def test_a_family_runs_every_task_that_has_no_declaration_of_its_own(co):
    co.task(name="mail:*")(lambda: current_job().task)
    co.task(name="mail:urgent")(lambda: "its own")
    jobs = co.jobs([co.enqueue("mail:weekly:eu"), co.enqueue("mail:urgent")])
    co.work(until_empty=True)
    assert jobs.results(30) == ["mail:weekly:eu", "its own"]


@pytest.mark.parametrize(
    "arguments",
    [["--shell", "--processes"], ["own:co", "--schema", "other"], ["own:co", "--dsn", "port=2"]],
)
def test_the_command_refuses_a_flag_that_it_would_ignore(tmp_path, arguments):
    module = "from coordinator import Coordinator\nco = Coordinator('port=1', schema='own')"
    (tmp_path / "own.py").write_text(module)
    refusal = run_inline(["worker", *arguments], status=2, folder=tmp_path).stderr
    assert arguments[1] in refusal and "no effect" in refusal
