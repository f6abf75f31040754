"""examples/shop: its own tests, and a run in which its workers are killed."""

import itertools
import shutil

import pytest

from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.direct]

ORDERS = 12
CUSTOMERS = f"""
from django.test import Client

web = Client(SERVER_NAME="localhost")
for name in ("Lam", "Lamp"):
    web.post("/products/lamp", dict(name=name, price=40))
assert web.post("/orders", dict(product="lamp", quantity=101, card="good")).status_code == 409
for n in range({ORDERS}):
    card = "empty" if n == 0 else "flaky" if n % 2 else "good"
    placed = web.post("/orders", dict(product="lamp", quantity=1 if n % 3 else 30, card=card))
    if n == 3:  # long before the job asks
        web.post(f"/orders/{{placed.json()['order']}}/approval", dict(by="ada"))
"""
# So that a kill finds a handler in the middle of its transaction.
SLOW_EVENTS = """
    create function linger() returns trigger language plpgsql
    as $$ begin perform pg_sleep(0.15); return null; end $$;
    create trigger linger after insert on orders_event execute function linger()
"""


@pytest.fixture
def shop(open_project, empty_dsn):
    return open_project("examples/shop", "SHOP_DSN", empty_dsn)


def test_its_tests_under_manage_py(shop):
    assert "Ran 11 tests" in shop.manage("test")


def test_its_tests_under_pytest_django(shop):
    plugins = "-p", "pytest_django.plugin", "-p", "no:cacheprovider"
    assert "11 passed" in shop.python("-m", "pytest", *plugins, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_it_loses_and_doubles_nothing_when_workers_are_killed(shop, connect):
    sql, workers, names = connect(shop.dsn), {}, map(str, itertools.count())

    def column(query, *values):
        return [row[0] for row in sql.execute(query, values)]

    def start():
        command = "manage.py", "coordinator", "worker", "-c", 3, "--host", (name := next(names))
        workers[name] = shop.start(*command, SHOP_LEASE_TTL="2")

    def kill_worker_of(task):
        running = "select host from coordinator.leases where task = %s and host = any(%s)"
        workers.pop(wait_until(lambda: column(running, task, [*workers]), 60)[0]).kill()

    def drain():
        live = "select id from coordinator.waiting union all select id from coordinator.leases"
        wait_until(lambda: not column(live), 60)

    shop.manage("migrate")
    sql.execute(SLOW_EVENTS)
    shop.manage("shell", "-c", CUSTOMERS)
    start()
    for task in ("charge", "invoice", "ship"):
        start()
        kill_worker_of(task)
    start()
    sql.execute("""
        select coordinator.signal(shipping_job, 'approval', '{"by": "ada"}')
        from (select * from orders_order order by id offset 1) paid where quantity = 30""")
    drain()

    orders = sql.execute("""
        select quantity, invoice_number, array(
            select text from orders_event where order_id = o.id order by id) as events
        from orders_order o order by id""").fetchall()
    assert orders.pop(0) == (30, None, [])
    for quantity, _, events in orders:
        shipped = "shipped" if quantity == 1 else "shipped, approved by ada"
        assert events.index("receipt sent") > 1
        events.remove("receipt sent")
        assert events == ["paid", "invoiced", shipped, "collected"]
    assert sorted(order.invoice_number for order in orders) == list(range(1, ORDERS))
    assert column("select search_text from orders_product") == ["lamp"]
    assert column("select state from coordinator.signals") == ["received"] * 3
    assert column("select id from coordinator.history where cause = 'lease_expired'") != []
    at_once = """
        select max((select count(*) from coordinator.history other where other.task = h.task
            and other.admitted_at <= h.admitted_at and other.finished_at > h.admitted_at))
        from coordinator.history h where task = 'call_courier'"""
    assert column(at_once)[0] <= 2

    # A job with a single attempt: no worker lives to tell of its failure.
    with connect(shop.dsn, autocommit=False) as obstacle:
        obstacle.execute("lock table orders_order")
        shop.manage("shell", "-c", "from orders.tasks import export; export.enqueue()")
        kill_worker_of("export")
    drain()
    assert column("select task from orders_alert order by id") == ["charge", "export"]


def test_a_worker_reloads_the_project(shop, connect, tmp_path):
    shop.folder = shutil.copytree(shop.folder, tmp_path / "shop")
    shop.manage("migrate")
    sql, worker = connect(shop.dsn), shop.start("manage.py", "coordinator", "worker", "--reload")
    tasks = "select unnest(tasks) from coordinator.workers"
    wait_until(lambda: ("ship",) in sql.execute(tasks).fetchall(), 60)
    with (shop.folder / "orders/tasks.py").open("a") as source:
        source.write("co.task(lambda: None, name='added')\n")
    wait_until(lambda: ("added",) in sql.execute(tasks).fetchall(), 60)
    worker.terminate()
    assert worker.wait() == 0
