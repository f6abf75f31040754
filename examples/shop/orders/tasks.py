from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import django
from asgiref.sync import sync_to_async
from django.db import connection, transaction
from django.db.models import Max

from coordinator import Failure, SignalTimeout, current_job
from coordinator.django import co
from orders import bank
from orders.models import Alert, Event, Order, Product

NEEDS_APPROVAL_FROM = 1000


@dataclass
class Invoice:
    number: int
    total: Decimal


@transaction.atomic
def finish(order: Order, text: str, result: object = None) -> None:
    """The event and the job's end commit together, so a worker's death never doubles an event."""
    Event.objects.create(order=order, text=text)
    current_job().complete(connection, result)


@co.task
def alert(failure: Failure) -> None:
    reason = (failure.error or failure.state).splitlines()[0]
    Alert.objects.get_or_create(job=failure.id, defaults={"task": failure.task, "reason": reason})


@co.task(retry_on=ConnectionError, max_attempts=10, on_failure=alert)
async def charge(order_id: int, card: str) -> None:
    order = await Order.objects.select_related("product").aget(id=order_id)
    job = current_job()
    await job.astep("pay", lambda: bank.pay(card, order.total, first_try=job.attempt == 1))
    await sync_to_async(finish)(order, "paid")


@co.task(process=True, aliases=["make_pdf"], max_attempts=10, on_failure=alert)
def invoice(order_id: int) -> Invoice | None:
    order = Order.objects.get(id=order_id)
    if "paid" not in order.story():
        return None
    # Numbers must have no gaps, which a sequence would leave.
    with co.lock("invoice numbers", timeout=60) as lease, transaction.atomic():
        lease.assert_fence(connection)
        order.invoice_number = Order.objects.aggregate(n=Max("invoice_number", default=0))["n"] + 1
        order.save(update_fields=["invoice_number"])
        made = Invoice(order.invoice_number, order.total)
        send_receipt.enqueue(order.id)
        finish(order, "invoiced", made)
    return made


@co.task(max_attempts=10, on_failure=alert)
def ship(order_id: int) -> None:
    order, text = Order.objects.get(id=order_id), "shipped"
    if order.invoice_number is None:
        return
    if order.total >= NEEDS_APPROVAL_FROM:
        try:
            approval = current_job().wait_for("approval", timeout=timedelta(days=3))
        except SignalTimeout:
            finish(order, "not approved")
            return
        text = f"shipped, approved by {approval['by']}"
    with transaction.atomic():
        call_courier.enqueue(order.id)
        finish(order, text)


@co.task(serial_key="courier", serial_limit=2, max_attempts=10)  # who has two telephones
def call_courier(order_id: int) -> None:
    finish(Order.objects.get(id=order_id), "collected")


@co.task
def reindex(sku: str, name: str) -> None:
    Product.objects.filter(sku=sku).update(search_text=name.lower())


@co.task(resource="reports", max_attempts=1, on_failure=alert)
def export() -> dict[int, Decimal]:
    return {order.id: order.total for order in Order.objects.select_related("product")}


if django.VERSION >= (6,):
    from django.tasks import task

    mail_task = task(queue_name="mail", priority=10)
else:
    mail_task = co.task


@mail_task
def send_receipt(order_id: int) -> None:
    Event.objects.get_or_create(order_id=order_id, text="receipt sent")
