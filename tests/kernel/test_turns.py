"""A turn's work, in pages and rows, is bounded and does not grow with what it has no use for."""

import pytest

from tests.kernel.calls import ids, refused
from tests.kernel.test_costs import hand_off_cost


@pytest.fixture
def kernel(private):
    return private.empty()


def counted(kernel, statistic, relation, action):
    query = f"select pg_stat_get_xact_{statistic}(%s::regclass)"
    before = kernel.begin().value(query, f"coordinator.{relation}")
    action()
    after = kernel.value(query, f"coordinator.{relation}")
    kernel.commit()
    return after - before


@pytest.mark.parametrize(
    ("table", "writes"),
    [("_tenant", 20), ("_account", 10), ("_bucket", 11), ("_host", 1), ("_lane", 20)],
)
def test_each_gate_writes_once_for_a_batch(kernel, table, writes):
    kernel.register_resource(
        "gpu", per_host=300, fair_share=True, tenant_limit=20, rate="999/s", tenant_rate="99/s"
    )
    kernel.set_budget("b", {"usd": 1000}, per_tenant=True)
    for tenant in range(10):
        kernel.enqueue_copies(80, tenant=f"t{tenant}", budget="b", cost={"usd": 1})
    worker = kernel.worker(host="h1")
    jobs = worker.exchange(worker.exchange(want=200), want=200)
    kernel.acquire("gpu", host="h1")  # or the host's row would be deleted, and made anew

    def hand_off():
        assert len(worker.exchange(jobs, want=200)) == 200

    assert 0 < counted(kernel, "tuples_updated", table, hand_off) <= writes + (table == "_host")


def test_admission_goes_on_while_a_backlog_comes_due(kernel):
    kernel.register_resource("gpu", capacity=2)
    first = kernel.enqueue_copies(2500, delay=5)[0]
    kernel.enqueue_copies(1500, task="lapsing", queue_timeout=6, priority=-100)
    worker = kernel.worker(tasks=["work", "lapsing"])
    kernel.advance(10)
    urgent = kernel.enqueue("work", resource="gpu", priority=1000)

    started = ids(worker.exchange(want=2))

    assert started[0] == urgent
    assert first <= started[1] < first + 2500
    assert (worker.reply.wake_in, kernel.resource().delayed) == (0, 1500)


def test_a_request_past_its_deadline_is_not_granted_while_it_awaits_its_end(kernel):
    kernel.register_resource("gpu", capacity=1)
    kernel.enqueue_copies(2500, queue_timeout=5)
    kernel.advance(5)
    fresh = kernel.enqueue("work", resource="gpu")
    worker = kernel.worker()
    assert [ids(worker.exchange(want=1)) for _ in range(3)] == [[], [], [fresh]]


@pytest.mark.slow
def test_a_flood_of_notes_is_folded_in_parts_with_admission_in_between(kernel):
    kernel.register_resource("gpu", capacity=1)
    kernel.run(
        "select coordinator.enqueue('work', resource => 'gpu') from generate_series(1, 21000)"
    )
    worker = kernel.worker()
    assert len(worker.exchange(want=1)) == 1
    assert worker.reply.wake_in == 0
    assert kernel.value("select count(*) from coordinator._arrival") == 1000
    worker.exchange()
    assert kernel.value("select depth from coordinator._lane") == kernel.resource().queued == 20999


def add_idle_workers(kernel, first, last, resource="gpu"):
    kernel.run(
        """select coordinator.register_worker('idle ' || n, array[%s], '{"work": {}}'),
            coordinator.exchange('idle ' || n, want => 1) from generate_series(%s::int, %s) n""",
        resource,
        first,
        last,
    )


def test_idle_workers_cost_a_turn_nothing_and_each_gets_a_job_in_linear_time(kernel):
    kernel.register_resource("gpu", unlimited=True, tenant_limit=1000)

    def cost(jobs):
        kernel.enqueue_copies(jobs, notify=False)
        return kernel.buffers("recover", "gpu") if jobs > 1 else kernel.buffers("acquire", "gpu")

    add_idle_workers(kernel, 1, 100)
    few, each_of_few = min(cost(1) for _ in range(3)), cost(97) / 97
    add_idle_workers(kernel, 101, 700)
    many, each_of_many = min(cost(1) for _ in range(3)), cost(597) / 597

    assert kernel.resource().queued == 0
    assert many < 1.5 * few
    assert each_of_many < 1.5 * each_of_few


def test_a_workers_other_resources_cost_a_hand_off_little_and_are_all_served(kernel):
    def serve(name, count):
        names = [f"{name} {n}" for n in range(count)]
        for each in names:
            kernel.register_resource(each, capacity=2)
            kernel.enqueue_copies(2, each)
        kernel.recover()
        worker = kernel.worker(name, names)
        cost, job = hand_off_cost(worker, *worker.exchange(want=1))
        return cost, len(worker.exchange([job], want=1000))

    (few, _), (many, rest) = serve("few", 16), serve("many", 300)
    assert many < 2 * few
    assert rest == 600 - 6


def test_a_worker_of_many_resources_that_skips_some_is_told_to_call_again(kernel):
    names = [f"site {n}" for n in range(100)]
    for name in names:
        kernel.register_resource(name, capacity=2)
    kernel.enqueue_copies(1, names[0])
    worker = kernel.worker(resources=names)
    running = worker.exchange(want=5)
    jobs = {kernel.enqueue("work", resource=name) for name in names[::25]}

    started = worker.exchange(running, want=5)
    assert len(started) < 4
    assert worker.reply.wake_in <= 0.05
    assert set(ids(started + worker.exchange(want=5))) == jobs


def test_an_open_enqueue_makes_no_turn_read_folded_notes_and_is_not_missed(kernel, private):
    kernel.register_resource("gpu", capacity=1)
    worker, producer = kernel.worker(), private.other(0).begin()
    late = producer.enqueue("work", resource="gpu", priority=100)
    kernel.run("select coordinator.enqueue('work', resource => 'gpu') from generate_series(1, 500)")
    jobs = worker.exchange(worker.exchange(want=1), want=1)

    assert counted(kernel, "tuples_returned", "_arrival_unfolded", worker.exchange) < 5
    producer.commit()
    assert ids(worker.exchange(jobs, want=1)) == [late]


def test_an_old_snapshot_does_not_lengthen_the_way_to_the_ledger_or_the_worker(kernel, private):
    kernel.register_resource("gpu", capacity=1)
    kernel.enqueue_copies(1100)
    worker = kernel.worker()
    jobs = worker.exchange(want=1)
    assert private.other(0).begin("repeatable read").resource().busy == 1
    for _ in range(1000):
        jobs = worker.exchange(jobs, want=1)

    def hand_off():
        jobs[:] = worker.exchange(jobs, want=1)

    assert counted(kernel, "blocks_fetched", "_ledger", hand_off) < 20
    assert counted(kernel, "blocks_fetched", "_worker", hand_off) < 50


def test_max_depth_holds_over_many_enqueues_without_counting_them_all_each_time(kernel):
    kernel.register_resource("gpu", unlimited=True, max_depth=1500)
    many = "select coordinator.enqueue('work', resource => 'gpu') from generate_series(1, 1500)"
    read = counted(kernel, "tuples_returned", "_arrival_unfolded", lambda: kernel.run(many))
    assert read < 110 * 1500
    with refused("CO004"):
        kernel.enqueue("work", resource="gpu")


@pytest.mark.slow
def test_a_slow_statement_is_not_taken_for_an_open_transaction(kernel, private):
    kernel.register_resource("gpu", capacity=1)
    slow = private.other(0).conn.pgconn
    slow.send_query(b"select coordinator.acquire('gpu'), pg_sleep(60)")
    while not kernel.value("select count(*) from pg_stat_activity where wait_event = 'PgSleep'"):
        pass
    with refused("CO005", f"a statement that is still running in backend {slow.backend_pid}\n"):
        kernel.acquire("gpu")
    kernel.run("select pg_cancel_backend(%s)", slow.backend_pid)
    while slow.get_result():
        pass
