"""A result has the type that its annotation describes, or its job fails and says why."""

import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr

from coordinator import (
    AsyncCoordinator,
    Coordinator,
    InvalidResult,
    JobError,
    JobFailed,
    current_job,
)


class Invoice(BaseModel):
    total: Decimal
    due: date


class Reminder(Invoice):
    fee: int


@dataclass
class Line:
    count: int


INVOICE = Invoice(total=Decimal("0.10"), due=date(2030, 1, 2))
STORED = {"total": "0.10", "due": "2030-01-02"}


@pytest.fixture(params=["database", "service"])
def client(request, dsn):
    token = None
    if request.param == "service":
        service = request.getfixturevalue("service")
        dsn, token = service.url, service.token("client", "acme")
    with Coordinator(dsn, token=token) as co:
        yield co


def returning(co, annotation, value):
    def function():
        return value

    function.__annotations__["return"] = annotation
    return co.task(function, name=f"task{len(co.tasks)}")


def test_results_come_back_as_their_annotations_say(co):
    moment = datetime(2030, 1, 2, tzinfo=UTC)
    cases = [  # the annotation, what is returned, and what the caller gets
        (Invoice, INVOICE, INVOICE),
        (Invoice, STORED, INVOICE),
        ("Invoice | None", None, None),
        (list[Line], [Line(1)], [Line(1)]),
        (dict[int, set[date]], {1: {INVOICE.due}}, {1: {INVOICE.due}}),
        (tuple[bytes, datetime], (b"a", moment), (b"a", moment)),
        (float, 3, 3.0),
        (Iterable[int], [1, 2], [1, 2]),
        (Awaitable[Line], Line(1), Line(1)),
        # Where the annotation says no more than JSON does.
        (dict, {"b": (1, 2), "a": 1}, {"b": [1, 2], "a": 1}),
        (dict[str, Any], {"b": (1, 2), "a": Counter("x")}, {"b": [1, 2], "a": {"x": 1}}),
        (None, "anything", "anything"),
        ("OnlyForTypeCheckers", {"a": (1,)}, {"a": [1]}),
    ]
    jobs = [returning(co, annotation, value).enqueue() for annotation, value, _ in cases]
    co.work(until_empty=True)
    results = co.jobs(jobs).results()
    assert [(type(each), each) for each in results] == [(type(c[2]), c[2]) for c in cases]
    assert list(results[10]) == ["b", "a"]


class Masked:
    """Versions of pydantic spell a hidden secret differently."""

    def __eq__(self, text):
        return "***" in text and "hush" not in text

    __hash__ = None


def test_a_wrong_result_fails_at_once_names_the_cause_and_is_kept(co):
    cases = [  # the annotation, what is returned, the cause, and what is kept
        (int, "many", "does not fit its annotation: Input should be a valid integer", "many"),
        (Invoice, None, "Input should be a valid dictionary", None),
        (Invoice, {"total": 1}, "due: Field required", {"total": 1}),
        (Invoice, Reminder(**STORED, fee=5), "a Reminder would arrive as", STORED | {"fee": 5}),
        (Line, Line("x"), "count: its JSON would not be read back", {"count": "x"}),
        (SecretStr, SecretStr("hush"), "stored in the clear", Masked()),
        ("Missing", INVOICE, "cannot be checked: name 'Missing' is not defined", None),
        (list[str], ["x" * 2**20], "over the 1,048,576 limit", None),
    ]
    jobs = [returning(co, annotation, value).enqueue() for annotation, value, *_ in cases]
    co.work(until_empty=True)
    for job, (*_, cause, kept) in zip(jobs, cases, strict=True):
        with pytest.raises(JobFailed, match=cause) as failure:
            job.result()
        assert (failure.value.result, job.status().attempt) == (kept, 1)


def test_every_handle_reads_the_type(client):
    seen = []

    @client.task
    async def bill() -> Invoice:
        return INVOICE

    @client.task
    def parent() -> list[Invoice]:
        job = current_job()
        one, many = job.spawn("one", bill), job.fan_out("many", bill, [{}])
        seen.append(job.spawn("named", "bill").result())
        seen.extend([one.result(), *many.results(), job.gather([one, many])])
        return [one.result()]

    one, many, root = bill.options(priority=1).enqueue(), bill.enqueue_many([{}]), parent.enqueue()
    client.work(1, until_empty=True)
    assert seen == [STORED, INVOICE, INVOICE, [INVOICE, [INVOICE]]]
    results = [one.result(), bill.job(one.id).result(), many[0].result(), *many[:1].results()]
    assert results + root.result() == [INVOICE] * 5
    assert client.job(one.id).result() == one.wait().result == STORED


async def test_async_handles_read_it_too(dsn):
    async with AsyncCoordinator(dsn) as co:
        bill = returning(co, Invoice, INVOICE)
        one, many = await bill.aenqueue(), await bill.aenqueue_many([{}])
        await co.work(until_empty=True)
        results = [await one.result(), await bill.ajob(one.id).result(), *await many.results()]
        assert results + await co.jobs([one]).results() == [INVOICE] * 4


def test_a_stored_result_of_another_type_is_refused_by_its_reader(co):
    job = returning(co, str, "from the release before").enqueue()
    co.work(until_empty=True)
    handle = returning(co, Invoice, INVOICE).job(job.id)
    with pytest.raises(InvalidResult, match=f"result of job {job.id} does not fit") as refusal:
        handle.result()
    assert refusal.value.result == "from the release before"
    [error] = co.jobs([handle]).results(return_exceptions=True)
    assert isinstance(error, InvalidResult)


def test_complete_takes_the_annotated_type(co, connect):
    @co.task
    def pay(good: bool) -> Invoice:
        with (conn := connect()).transaction():
            current_job().complete(conn, INVOICE if good else "paid")

    good, bad = pay.enqueue(True), pay.enqueue(False)
    co.work(until_empty=True)
    assert good.result() == INVOICE
    assert "does not fit its annotation" in bad.wait().error
    assert (bad.wait().attempt, bad.wait().result) == (1, "paid")


def test_a_step_gives_the_same_the_first_time_and_in_a_replay(co):
    runs = []

    def draw() -> tuple[Invoice, date]:
        return INVOICE, INVOICE.due

    async def later() -> Line:
        return Line(1)

    @co.task(backoff=0)
    async def work():
        job = current_job()
        runs.append(
            [
                await job.astep("annotated", draw),
                await job.astep("async", later),
                await job.astep("shared", lambda: STORED, returns=Invoice, key=1),
                await job.astep("plain", lambda: (1, 2)),
            ]
        )
        if job.attempt == 1:
            raise JobError("once more")

    work.enqueue()
    co.work(until_empty=True)
    assert runs == [[(INVOICE, INVOICE.due), Line(1), INVOICE, [1, 2]]] * 2


def test_a_step_of_the_wrong_type_says_so(co):
    steps = {
        "name its type with returns=": lambda job: job.step("s", lambda: INVOICE),
        "due: Field required": lambda job: job.step("s", lambda: {"total": 1}, returns=Invoice),
        "returns cannot be checked": lambda job: job.step("s", pytest.fail, returns=Coordinator),
    }
    task = co.task(name="work")(lambda cause: steps[cause](current_job()))
    jobs = {cause: task.enqueue(cause) for cause in steps}
    co.work(until_empty=True)
    for cause, job in jobs.items():
        assert cause in job.wait().error
        assert job.wait().attempt == 1
    assert jobs["due: Field required"].wait().result == {"total": 1}


@pytest.mark.slow
def test_mypy_knows_the_types(pytestconfig):
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/values/typed_program.py"],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout
