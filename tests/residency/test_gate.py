"""One host: loading, evicting, keeping alive and failing."""

import contextlib

import psycopg
import pytest

from tests.residency.fleet import Ticket, call


@contextlib.contextmanager
def refused(sqlstate, message):
    with pytest.raises(psycopg.Error, match=message) as raised:
        yield
    assert raised.value.sqlstate == sqlstate


def test_one_load_serves_all_and_memory_is_free_only_once_seen_to_be(fleet):
    host = fleet.host(100, {"x": {"memory": 60, "parallel": 2}, "y": 60})
    first, second, third = fleet.ask("x"), fleet.ask("x", owner="other"), fleet.ask("x")
    assert [t.gate for t in (first, second, third)] == ["model_loading"] * 3
    host.report("x", "resident")
    assert (first.admitted, second.admitted, third.gate) == (True, True, "model_busy")
    assert first.row.details["placement"] == {
        "host": "a",
        "runtime": "rt",
        "kind": "process",
        "url": "http://a/x",
        "model": "x",
        "runtime_model": "x",
    }

    other = fleet.ask("y")
    for ticket in (first, second, third):
        assert host.sync() == {"x": "ready"}
        ticket.release()
    assert host.sync() == {"x": "unloading"}
    assert host.report("x", "failed", error="stuck") == {"x": "unloading"}
    assert host.report("x", "gone") == {"y": "loading"}
    host.settle()
    other.release()
    assert fleet.events("loaded", "unloaded", "unload_failed") == [
        ("x", "loaded", "demand"),
        ("x", "unload_failed", "evicted"),
        ("x", "unloaded", "evicted"),
        ("y", "loaded", "demand"),
    ]
    assert [(c.model, c.host) for c in fleet.view("model_calls")] == [("x", "a")] * 3 + [("y", "a")]


def test_eviction_order_and_max_loaded(fleet):
    host = fleet.host(
        100, {"x": 1, "y": 1, "z": 1, "low": {"memory": 1, "priority": 0}}, max_loaded=2
    )
    tickets = [fleet.ask(model) for model in "xyz"]
    assert host.sync() == {"x": "loading", "y": "loading"}
    tickets.pop().cancel()
    host.settle()
    for ticket in reversed(tickets):
        fleet.clock.advance(1)
        ticket.release()
    fleet.clock.advance(1)
    fleet.use("low")
    assert host.settle() == ["low", "x"]
    fleet.use("z")
    assert host.settle() == ["x", "z"]


def test_keep_alive_runs_from_the_end_of_the_last_call(fleet):
    host = fleet.host(100, {"x": 60, "y": 60})

    def after(seconds):
        fleet.clock.advance(seconds)
        return host.settle()

    ticket = fleet.hold("x")
    assert after(1000) == ["x"]
    ticket.release()
    assert (after(299), after(1)) == (["x"], [])

    fleet.use("x", keep_alive=0)
    assert after(0) == []
    assert fleet.call("extend_model", model="x", keep_alive="1h")[0].status == "not_loaded"

    fleet.use("x")
    fleet.call("extend_model", model="x", keep_alive="1h")
    fleet.use("x")
    assert after(3000) == ["x"]
    fleet.call("extend_model", model="x", keep_alive="10")
    assert (after(9), after(1)) == (["x"], [])

    fleet.use("x", keep_alive="-1m")
    assert after(10**5) == ["x"]
    fleet.use("y")
    assert [e.reason for e in fleet.events("unloaded")] == ["expired"] * 3 + ["evicted"]
    with refused("22023", "keep_alive must be"):
        fleet.ask("x", keep_alive="1d")


def test_pins_and_reservations(fleet):
    host = fleet.host(100, {"x": 40, "y": 40, "big": 70, "kept": {"memory": 20, "reserved": True}})
    fleet.use("big")
    fleet.call("pin_model", model="x")
    assert host.settle() == ["x"]
    fleet.clock.advance(10**4)
    assert host.settle() == ["x"]
    assert fleet.call("unload_model", model="x")[0].status == "pinned"
    with refused("CO061", "pinned, reserved and advisory models take 60 bytes"):
        fleet.ask("big")
    with refused("CO061", "can never fit"):
        fleet.call("pin_model", model="big")
    with refused("CO061", "can never fit"):
        fleet.ask(memory=1, reserve_models=["y"])

    fleet.call("pin_model", model="x", pinned=False)
    fleet.use("x")
    fleet.use("y")
    fleet.hold(memory=1, reserve_models=["x"])
    assert host.settle() == ["x"]


def test_dwell_and_anti_thrash(fleet):
    host = fleet.host(100, {"x": 60, "y": 60}, min_dwell=10, anti_thrash=60)
    fleet.use("x")
    ticket = fleet.ask("y")
    fleet.clock.advance(9)
    assert ticket.poll().details["gate"] == "dwell"
    fleet.clock.advance(1)
    ticket.poll()
    assert host.settle() == ["y"]
    ticket.release()

    ticket = fleet.ask("x")
    fleet.clock.advance(60)
    assert ticket.poll().details["gate"] == "anti_thrash"
    fleet.clock.advance(0.01)
    ticket.poll()
    assert host.settle() == ["x"]
    assert fleet.events("held") == [("y", "held", "dwell"), ("x", "held", "anti_thrash")]


def test_a_failed_load_fails_its_waiters_and_backs_off(fleet):
    host = fleet.host(100, {"x": 60})
    for backoff in (1, 2, 4):
        tickets = [fleet.ask("x"), fleet.ask("x", owner="other")]
        host.report("x", "failed", error="bad file")
        assert {t.row.details["cause"] for t in tickets} == {"model_load_failed"}
        assert host.settle() == []
        fleet.clock.advance(backoff - 0.01)
        with refused("CO063", "bad file"):
            fleet.ask("x")
        fleet.clock.advance(0.01)
    fleet.use("x")
    assert fleet.view("models")[0].failures == 0


def test_hopeless_requests_are_refused_at_once_and_leak_nothing(fleet):
    host = fleet.host(100, {"x": 60, "y": 60, "huge": 101}, lease_ttl=15)
    fleet.use("x")
    with refused("CO060", 'unknown model "nope"'):
        fleet.ask("nope")
    with refused("CO061", "needs 101 bytes"):
        fleet.ask("huge")
    with refused("CO064", 'host "b" does not have a memory budget'):
        fleet.ask(memory=1, host="b")
    fleet.call("register_resource", name="models", max_depth=0)
    with refused("CO004", "full"):
        fleet.ask("y")
    assert host.sync() == {"x": "ready"}

    fleet.call("register_resource", name="models", max_depth=9)
    holder, waiter = fleet.hold("x"), fleet.ask("x")
    host.declare(None, error="connection refused")
    assert waiter.row.details["cause"] == "runtime_unavailable"
    with refused("CO062", "connection refused"):
        fleet.ask("x")
    host.declare(None)

    waiter = fleet.ask("x")
    fleet.clock.advance(15)
    assert "no agent runs" in waiter.poll().details["error"]
    holder.release()
    assert fleet.ask(memory=50).row.details["cause"] == "runtime_unavailable"
    assert {(r.busy, r.queued) for r in fleet.view("resources")} == {(0, 0)}
    assert [m.running for m in fleet.view("models")] == [0] * 3


def test_a_reported_failure_holds_new_calls_until_the_agent_has_looked(fleet):
    host = fleet.host(100, {"x": 60})
    broken, waiter = fleet.hold("x"), fleet.ask("x")
    stale = host.models["x"] | {"is": "gone"}
    fleet.call("report_runtime_failure", id=broken.id, token=broken.row.token, error="reset")
    broken.release()
    assert not waiter.admitted
    assert host.report("x", "gone", exit_code=-9) == {"x": "loading"}
    host.settle()
    assert host.sync(reports=[stale]) == {"x": "ready"}
    assert waiter.admitted
    assert fleet.events("unloaded") == [("x", "unloaded", "runner_exit")]


def test_unloading_and_shutdown_wait_for_calls(fleet):
    host = fleet.host(100, {"x": {"memory": 60, "parallel": 9}, "y": 60})
    holder = fleet.hold("x")
    assert fleet.call("unload_model", model="x")[0].status == "draining"
    later = fleet.ask("x")
    assert host.settle() == ["x"] and not later.admitted
    holder.release()
    assert host.settle() == ["x"] and later.admitted

    waiter = fleet.ask("y")
    assert host.sync(state="closing") == {"x": "draining"}
    assert "shutting down" in waiter.row.details["error"]
    later.release()
    assert host.sync(state="closing") == {"x": "unloading"}


def test_a_model_loaded_from_outside_is_counted_and_the_host_trimmed(fleet):
    host = fleet.host(100, {"x": 60, "y": 60}, control="keep-alive")
    holder = fleet.hold("x")
    assert host.report("x", "gone") == {"x": "ready"}  # the daemon reloads it for the holder
    assert host.report("y", "resident") == {"x": "ready", "y": "unloading"}
    holder.release()
    host.declare({"y": 60})
    assert host.settle() == []
    assert [e.reason for e in fleet.events("unload_started")] == ["over_budget", "removed"]
    assert [m.model for m in fleet.view("models")] == ["y"]


def test_one_agent_acts_for_a_host(fleet):
    host = fleet.host(100, {"x": 60}, lease_ttl=15)
    fleet.use("x")
    with refused("CO065", "already has an agent"):
        fleet.call("register_model_host", host="a", owner="next", memory="100")
    with refused("CO065", "stop them first"):
        fleet.call("drop_model_host", host="a")
    fleet.clock.advance(15)
    [successor] = fleet.call("register_model_host", host="a", owner="next", memory="100")
    with refused("CO002", "does not hold host"):
        host.sync()
    host.token = successor.token
    assert host.sync(state="stopped") == {"x": "unloading"}
    fleet.call("drop_model_host", host="a")
    assert fleet.view("models") == []
    fleet.clock.advance(31 * 86400)
    fleet.call("maintain")
    assert fleet.view("model_events") == []


def test_plain_bytes_evict_idle_models_and_count_until_released(fleet):
    host = fleet.host("100GB", {"x": "60GB"})
    fleet.call("register_resource", name="train", unlimited=True)
    call_on_x = fleet.hold("x")
    training = fleet.ask(resource="train", memory="70GB")
    assert host.settle() == ["x"] and training.gate == "memory"
    call_on_x.release()
    assert host.sync() == {"x": "unloading"} and not training.admitted
    assert host.settle() == [] and training.admitted
    assert fleet.view("model_hosts")[0].free_bytes == 30 * 10**9

    large, small = fleet.ask(memory="90GB"), fleet.ask(memory="20GB")
    assert not small.admitted  # it would fit, and would starve the large one
    training.release()
    assert large.admitted
    both = fleet.ask("x", memory="20GB", lease_ttl=5)
    large.release()
    assert host.settle() == ["x"] and small.admitted and both.admitted
    assert fleet.view("model_hosts")[0].free_bytes == 0
    fleet.clock.advance(5)
    fleet.call("recover")
    assert fleet.view("model_hosts")[0].plain_bytes == 20 * 10**9


def test_two_resources_cannot_both_be_told_that_there_is_room(fleet, connect):
    fleet.host(100, {})
    fleet.call("register_resource", name="other", unlimited=True)
    conn = connect()
    with conn.transaction():
        assert Ticket(conn, "other", {"memory": 60}).admitted
        second = fleet.ask(memory=60)
        assert not second.admitted
    assert second.poll().status == "queued"
    second.cancel()

    conn.execute("begin isolation level repeatable read; select 1")
    fleet.hold(memory=40)
    with pytest.raises(psycopg.errors.SerializationFailure):
        call(conn, "acquire", resource="other", options={"memory": 40, "host": "a"})
