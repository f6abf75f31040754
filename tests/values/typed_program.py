"""Never run: mypy checks it. An ignore that is not needed is an error too."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, assert_type

from pydantic import BaseModel

from coordinator import (
    AsyncJob,
    Child,
    Coordinator,
    CoordinatorError,
    Failure,
    Job,
    Jobs,
    current_job,
)

co = Coordinator()


class Invoice(BaseModel):
    total: int


@dataclass
class Line:
    text: str


class Colour(StrEnum):
    RED = "red"


@co.task
def alert(failure: Failure) -> None:
    assert_type(failure.id, int)


@co.task(on_failure=alert)
def bill(order: int) -> Invoice:
    return Invoice(total=order)


@co.cron("@daily")
@co.task
async def count(text: str = "") -> int:
    return len(text)


def plain_caller() -> None:
    assert_type(bill(1), Invoice)
    assert_type(bill.enqueue(1), Job[Invoice])
    assert_type(bill.options(on_failure=alert).enqueue(order=1).result(), Invoice)
    assert_type(count.enqueue("a").result(), int)
    assert_type(count.job(7).result(), int)
    assert_type(count.enqueue_many([{}]), Jobs[int])
    many = bill.enqueue_many([{"order": 1}])
    assert_type(many[0].result(), Invoice)
    assert_type(many.results(), list[Invoice])
    assert_type(many.results(return_exceptions=True), list[Invoice | CoordinatorError])
    assert_type(co.enqueue("bill", on_failure=alert).result(), Any)
    bill.enqueue("one")  # type: ignore[arg-type]
    count.enqueue(colour=1)  # type: ignore[call-overload]
    bill.options(on_failure=print)  # type: ignore[arg-type]


async def async_caller() -> None:
    assert_type(await bill.aenqueue(1), AsyncJob[Invoice])
    assert_type(await (await count.options(priority=1).aenqueue()).result(), int)
    assert_type(await (await count.aenqueue_many([{}])).results(), list[int])
    assert_type(await bill.ajob(7).result(), Invoice)


def plain_handler() -> None:
    job = current_job()
    one, other = job.spawn("a", bill, {"order": 1}), job.spawn("b", count)
    assert_type(one, Child[Invoice])
    assert_type(other.result(), int)
    assert_type(job.spawn("c", "by_name").result(), Any)
    many = job.fan_out("d", count, [{}])
    assert_type(list(many.results()), list[int])
    assert_type(job.gather([one, one]), list[Invoice])
    assert_type(job.gather([many]), list[list[int]])
    assert_type(job.gather([one, other, many]), list[Any])
    assert_type(job.map(bill, [1]), list[Invoice])

    assert_type(job.step("a", lambda: "text"), str)
    assert_type(job.step("a", lambda: 1, key=1), int)
    assert_type(job.step("a", lambda: ["a"]), list[str])
    assert_type(job.step("a", lambda: Colour.RED), str)
    assert_type(job.step("a", lambda: (1, 2)), Any)
    assert_type(job.step("a", lambda: [(1, 2)]), Any)
    assert_type(job.step("a", lambda: (1, 2), returns=tuple[int, int]), tuple[int, int])
    assert_type(job.step("a", lambda: bill(1), returns=Invoice), Invoice)
    assert_type(job.step("a", line), Line)
    assert_type(job.step("a", invoice), Invoice)


async def async_handler() -> None:
    job = current_job()
    assert_type(await (await job.aspawn("a", count)).aresult(), int)
    async for each in (await job.afan_out("b", bill, [{"order": 1}])).aresults():
        assert_type(each, Invoice)
    assert_type(await job.astep("a", lambda: count("a")), int)
    assert_type(await job.astep("a", lambda: "text"), str)
    assert_type(await job.astep("a", line), Line)
    assert_type(await job.astep("a", pair), Any)
    assert_type(await job.astep("a", pair, returns=tuple[int, int]), tuple[int, int])


def line() -> Line:
    return Line("")


def invoice() -> Invoice:
    return Invoice(total=1)


async def pair() -> tuple[int, int]:
    return 1, 2
