"""A program that every release must be able to run: `work CONCURRENCY` or `produce TENANT`."""

import itertools
import signal
import sys
import threading

from pydantic import BaseModel

from coordinator import Coordinator, current_job

co = Coordinator()


class Order(BaseModel):
    quantity: int
    note: str = ""


@co.task(resource="gpu", budget="spend", cost={"usd": 1})
def price(order: Order, rates: dict[str, int]) -> dict:
    return {"total": order.quantity * rates["standard"], "by": "price"}


@co.task
def invoice(quantity: int) -> int:
    job = current_job()
    rates = job.step("rates", lambda: {"standard": 3, "low": 1})
    child = job.spawn("price", price, {"order": Order(quantity=quantity), "rates": rates})
    return child.result()["total"]


def one_round(number, tenant):
    job = invoice.options(tenant=tenant, idempotency_key=f"order-{number}").enqueue(number)
    with co.acquire("gpu", tenant=tenant, timeout=60):
        pass
    assert job.result(60) == 3 * number


def produce(tenant):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    for number in itertools.count():
        if stop.is_set():
            return
        one_round(number, tenant)


if __name__ == "__main__":
    co.work(concurrency=int(sys.argv[2])) if sys.argv[1] == "work" else produce(sys.argv[2])
