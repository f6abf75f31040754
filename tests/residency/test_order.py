"""Who goes next when models compete, and on which host."""

from uuid import uuid4

import pytest

from tests.residency.fleet import Ticket, new_key


def serve(fleet, tickets, count):
    """End `count` calls, one a second, and yield each as it ends."""
    for _ in range(count):
        tickets[0].poll()
        fleet.hosts[0].settle()
        running = {lease.id for lease in fleet.view("leases")}
        ticket = next(t for t in tickets if t.id in running)
        fleet.clock.advance(1)
        ticket.release()
        tickets.remove(ticket)
        yield ticket


def loads_for_alternating_calls(fleet, max_wait):
    fleet.host(100, {"x": 60, "y": 60}, max_wait=max_wait)
    tickets, plans = [], {}

    def ask(models):
        if models:
            tickets.append(fleet.ask(models[0]))
            plans[tickets[-1]] = models[1:]

    for client in range(8):
        ask("xyxyxy"[client % 2 :][:5])
    for ticket in serve(fleet, tickets, 40):
        ask(plans[ticket])
    assert max(call.waited.total_seconds() for call in fleet.view("model_calls")) <= 30
    return len(fleet.events("loaded"))


@pytest.mark.parametrize(("max_wait", "loads"), [(0, range(30, 41)), (30, range(1, 8))])
@pytest.mark.slow
def test_work_for_the_loaded_model_is_preferred(fleet, max_wait, loads):
    assert loads_for_alternating_calls(fleet, max_wait) in loads


def test_a_steady_stream_gives_way_within_the_bound(fleet):
    host = fleet.host(100, {"x": {"memory": 60, "parallel": 2}, "y": 60}, max_wait=10, min_dwell=5)
    running = [fleet.hold("x")]
    other = fleet.ask("y")
    for _ in range(10):
        fleet.clock.advance(1)
        running.append(fleet.ask("x"))
        if running[0].admitted:
            running.pop(0).release()
        host.settle()
    assert other.admitted
    assert len(fleet.view("model_calls")) >= 8
    assert fleet.events("drain_started") == [("x", "drain_started", "evicted")]


def test_old_backlogs_take_turns(fleet):
    fleet.host(100, dict.fromkeys("xyz", 60), max_wait=6)
    tickets = [fleet.ask(model) for model in "xyz" for _ in range(9)]
    fleet.hosts[0].settle()
    fleet.clock.advance(3600)
    order = "".join("xyz"[(t.id - 1) // 9] for t in serve(fleet, tickets, 18))
    assert set(order[:7]) == set("xyz")
    assert len(fleet.events("loaded")) <= 10


@pytest.mark.parametrize("model", ["x", "y"])
def test_an_interactive_call_waits_for_one_batch_call_at_most(fleet, model):
    fleet.host(100, {"x": 60, "y": 60})
    tickets = [fleet.hold("x"), *(fleet.ask("x") for _ in range(49))]
    fleet.clock.advance(3600)
    urgent = fleet.ask(model, interactive=True)
    assert list(serve(fleet, [urgent, *tickets], 3)) == [tickets[0], urgent, tickets[1]]


def test_an_interactive_call_passes_a_drain_and_a_cancel_ends_it(fleet):
    fleet.host(100, {"x": {"memory": 60, "parallel": 9}, "y": 60}, max_wait=10)
    fleet.hold("x")
    other = fleet.ask("y")
    fleet.clock.advance(10)
    batch = fleet.ask("x")
    assert "making way" in batch.row.details["reason"]
    other.cancel()
    assert batch.admitted

    fleet.ask("y")
    fleet.clock.advance(10)
    assert not fleet.ask("x").admitted
    assert fleet.ask("x", interactive=True).admitted


def test_work_that_cannot_start_does_not_keep_its_model(fleet):
    host = fleet.host(100, {"x": 60, "y": 60})
    fleet.use("x")
    fleet.call(
        "enqueue", task="nobody runs this", resource="models", options={"model": "x", "priority": 9}
    )
    ticket = fleet.ask("y")
    fleet.clock.advance(2)
    ticket.poll()
    assert host.settle() == ["y"]


def test_the_choice_among_hosts(fleet):
    models = {"x": {"memory": 60, "parallel": 2}, "y": 60}
    a, b = fleet.host(100, models), fleet.host(100, models, name="b")
    fleet.use("x", model_host="b")
    first, second = fleet.hold("x"), fleet.hold("x")
    assert (first.host, second.host, a.settle()) == ("b", "b", [])
    third = fleet.hold("x")
    assert third.host == "a"

    third.release()
    fleet.use("y")
    assert (a.settle(), b.settle()) == (["y"], ["x"])
    waiter = fleet.ask("x")
    assert a.settle() == ["y"] and waiter.gate == "model_busy"
    b.declare(None, error="gone")
    a.settle()
    assert waiter.host == "a"


def test_jobs_wait_out_a_failed_load_and_go_where_there_is_memory(fleet):
    a, b = fleet.host(100, {"x": 60}), fleet.host(100, {}, name="b")

    def exchange(worker):
        return fleet.call("exchange", owner=worker, want=1)[0].jobs

    for name in "ab":
        fleet.conn.execute(
            "select coordinator.register_worker(%s, '{models}', '{\"t\": {}}', host => %s)",
            [f"on {name}", name],
        )
    [(job,)] = fleet.call("enqueue", task="t", resource="models", options={"model": "x"})
    assert exchange("on a") == []
    a.report("x", "failed", error="bad file")
    a.settle()
    assert fleet.call("why", id=job)[0].gate == "model_load_failed"
    fleet.clock.advance(1)
    exchange("on a")
    a.settle()
    [granted] = exchange("on a")
    assert granted["options"]["placement"]["url"] == "http://a/x"

    exchange("on b")
    fleet.call("enqueue", task="t", resource="models", options={"memory": 50})
    fleet.call("exchange", owner="on a", want=1, seen=1)
    assert len(exchange("on b")) == 1
    assert (a.settle(), b.settle()) == (["x"], [])


def test_a_gateway_call_that_skips_the_queue_skips_no_gate(fleet):
    def ask(**arguments):
        return Ticket.through_gateway(fleet.conn, key, "x", **arguments)

    key, once = new_key(fleet.conn), uuid4()
    fleet.host(100, {"x": {"memory": 60, "parallel": 2}})
    fleet.use("x")
    first = ask(call_id=once)
    assert first.admitted and ask(call_id=once).id == first.id

    for closed, opened, gate in [
        ({"state": "paused"}, {"state": "available"}, "paused"),
        ({"capacity": 1}, {"unlimited": True}, "slots"),
    ]:
        fleet.call("register_resource", name="inference", **closed)
        ticket = ask(call_id=(again := uuid4()))
        assert ticket.gate == gate and ask(call_id=again).id == ticket.id
        fleet.call("register_resource", name="inference", **opened)
        ticket.release()

    fleet.call("set_rate", resource="inference", rate="1/min")
    ask().release()
    assert ask().gate == "rate"
    first.release()
    counts = {r.name: (r.busy, r.queued, r.completed) for r in fleet.view("resources")}
    assert counts["inference"] == (0, 1, 4)
