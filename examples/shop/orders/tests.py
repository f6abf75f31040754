from datetime import timedelta
from decimal import Decimal

from django.test import TestCase, TransactionTestCase

from coordinator import QueueTimeout
from coordinator.django import co
from coordinator.django.testing import arun_until_empty, run_for, run_until_empty
from orders import tasks
from orders.models import Alert, Order, Product


class Shopping:
    def setUp(self):
        Product.objects.create(sku="lamp", name="Lamp", price=40)

    def order(self, quantity=1, card="good"):
        form = {"product": "lamp", "quantity": quantity, "card": card}
        return Order.objects.filter(
            id=self.client.post("/orders", form).json().get("order")
        ).first()

    def steps(self, order):
        return [text for text in order.story() if text != "receipt sent"]

    def test_an_order_keeps_its_sequence_through_a_retry(self):
        first, second = self.order(card="flaky"), self.order(quantity=2)
        run_until_empty()
        self.assertEqual(self.steps(first), ["paid", "invoiced", "shipped", "collected"])
        self.assertIn("receipt sent", first.story())
        invoices = [tasks.invoice.job(each.invoice_job).result() for each in (first, second)]
        self.assertEqual(invoices, [tasks.Invoice(2, Decimal(40)), tasks.Invoice(1, Decimal(80))])
        shown = self.client.get(f"/orders/{second.id}").json()
        self.assertEqual(shown["invoice"], {"number": 1, "total": "80.00"})

    def test_a_refused_order_leaves_no_jobs(self):
        self.assertIsNone(self.order(quantity=101))
        self.assertEqual(co.queue(), [])


class Committed(Shopping, TransactionTestCase):
    """Here `invoice` runs in a process of its own."""


class Orders(Shopping, TestCase):
    def test_a_declined_card_is_not_tried_again_and_raises_an_alert(self):
        order = self.order(card="empty")
        with self.assertLogs("coordinator", "ERROR"):
            run_until_empty()
        self.assertEqual(order.story(), [])
        self.assertEqual(len(list(co.history(task="charge"))), 1)
        self.assertRegex(Alert.objects.get(task="charge").reason, "CardDeclined: .* 40.00")

    def test_a_large_order_waits_for_approval(self):
        approved, forgotten = self.order(quantity=25), self.order(quantity=25)
        run_for(timedelta(days=2))
        self.assertEqual(self.steps(approved), ["paid", "invoiced"])

        for _ in range(2):  # a double click
            self.client.post(f"/orders/{approved.id}/approval", {"by": "ada"})
        run_until_empty()
        self.assertEqual(self.steps(approved)[2:], ["shipped, approved by ada", "collected"])
        self.assertEqual(self.steps(forgotten)[2:], ["not approved"])
        late = self.client.post(f"/orders/{forgotten.id}/approval", {"by": "ada"})
        self.assertEqual(late.status_code, 409)

    def test_the_courier_gets_two_calls_at_a_time(self):
        order = self.order()
        calls = [tasks.call_courier.options(delay=60).enqueue(order.id) for _ in range(3)]
        run_for(0)
        self.assertEqual([call.why().gate for call in calls[:3]], ["time", "time", "serial_key"])

    def test_invoice_numbers_have_a_lock(self):
        with co.lock("invoice numbers"), self.assertRaises(QueueTimeout):
            co.lock("invoice numbers", timeout=0)

    def test_a_job_from_before_the_renaming_still_runs(self):
        order = Order.objects.create(product_id="lamp", quantity=1)
        order.events.create(text="paid")
        job = co.enqueue("make_pdf", {"order_id": order.id})
        run_until_empty()
        self.assertEqual(job.result(), {"number": 1, "total": "40.00"})

    def test_a_burst_of_edits_is_indexed_once(self):
        for name in ("Lam", "Lamp", "Desk Lamp"):
            self.client.post("/products/lamp", {"name": name, "price": 40})
        run_until_empty()
        self.assertEqual(Product.objects.get().search_text, "desk lamp")
        self.assertEqual(len(list(co.history(task="reindex"))), 1)

    async def test_requests_share_an_export_until_it_starts(self):
        async def request():
            return (await self.async_client.post("/exports")).json()["job"]

        first = await request()
        order = await Order.objects.acreate(product_id="lamp", quantity=2)
        self.assertEqual(await request(), first)
        await arun_until_empty()
        self.assertEqual(await tasks.export.ajob(first).result(), {order.id: Decimal(80)})
        self.assertNotEqual(await request(), first)
