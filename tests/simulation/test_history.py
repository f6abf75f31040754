"""A replay of history gives the waits that the same demand really has, under each gate."""

import asyncio
import random
import time
from datetime import UTC, datetime, timedelta

import pytest
from psycopg.types.json import Jsonb

from coordinator import AsyncCoordinator, Coordinator, InvalidArgument, UnknownResource
from coordinator.simulation.caveats import MISFIT
from coordinator.simulation.history import read_history
from tests.support import pooling

JOBS = 30


def figures(run):
    return run["mean_wait"], run["p95_wait"], run["started"]


def close_to(waits):
    return pytest.approx(waits, rel=0.001, abs=0.01)


def tenants(past):
    past.declare(
        capacity=6, fair_share=True, tenant_limit=4, aging="10s", tenants={"a": {"share": 3}}
    )
    return lambda chance, seconds: past.job(
        seconds,
        tenant=chance.choice("abc"),
        weight=chance.choice([1, 1, 3]),
        priority=chance.choice([0, 5]),
        interactive=chance.random() < 0.2,
    )


def rates(past):
    rate = "100 tokens/10s; 20/min burst 3"
    past.declare(
        capacity=5, rate=rate, tenant_rate="6/min burst 2", tenants={"a": {"rate": "30/min"}}
    )
    return lambda chance, seconds: past.job(
        seconds, tenant=chance.choice("abc"), cost={"tokens": chance.randrange(90)}
    )


def budget(past):
    past.kernel.set_budget("spend", {"usd": 15})
    past.declare(capacity=5, budget="spend")
    past.at(150, past.kernel.set_budget, "spend", {"usd": 100})
    return lambda chance, seconds: past.job(seconds, cost={"usd": 1})


def keys_and_dependencies(past):
    past.declare(capacity=4)

    def make(chance, seconds):
        needed = chance.sample(past.ids, min(len(past.ids), chance.randrange(3)))
        key = {"serial_key": chance.choice("xy")} if not needed else {}
        past.job(seconds, depends_on=needed, **key)

    return make


def also(past):
    past.declare(capacity=4)
    past.declare("disk", capacity=2)
    past.declare("cpu", capacity=3)
    past.hire("other", resources=["disk", "cpu"])

    def make(chance, seconds):
        kinds = [
            {"also": {"disk": 1}},
            {},
            {"resource": "disk"},
            {"resource": "cpu", "also": {"gpu": 2}},
        ]
        past.job(seconds, **chance.choice(kinds))

    return make


def tickets_that_give_up(past):
    past.declare(capacity=2, queue_timeout="40s")

    def make(chance, seconds):
        chance.choice([past.job, past.ticket])(seconds)
        if chance.random() < 0.3:
            past.at(past.now + 9, past.kernel.cancel, past.ids[-1])

    return make


def retries_and_sleeps(past):
    past.declare(capacity=5)

    def sleep(lease):
        past.kernel.sleep(lease.id, lease.token, "nap", timedelta(seconds=7))
        return {"state": "suspended"}

    def fail(lease):
        return {"state": "failed", "retry": True, "delay": 4}

    return lambda chance, seconds: past.job(
        seconds, seconds / 3, ending=chance.choice([sleep, fail]), delay=chance.choice([0, 20])
    )


def changes(past):
    past.declare(capacity=2)
    past.at(30, past.kernel.pause, "gpu")
    past.at(45, past.declare, capacity=6, aging="off")
    past.at(60, past.kernel.resume, "gpu")
    past.at(80, past.declare, capacity=3, rate="10/min burst 1")
    return lambda chance, seconds: past.job(seconds, priority=chance.randrange(3))


def backfill_and_preemption(past):
    past.declare(capacity=8, backfill=True, default_time_limit="60s")
    return lambda chance, seconds: past.job(
        seconds,
        weight=chance.choice([1, 2, 2, 8]),
        **chance.choice([{"timeout": seconds + 1}, {"preemptible": True, "priority": -1}]),
    )


def slow_victims(past):
    past.declare(capacity=3)
    past.stops_in = 4
    past.at(0, past.job, 5000, weight=3, preemptible=True, priority=-1)
    return lambda chance, seconds: past.job(seconds)


def a_passing_budget(past):
    past.declare(capacity=5)
    past.at(20, past.kernel.set_budget, "spend", {"usd": 3}, per_tenant=True)
    past.at(80, past.kernel.drop_budget, "spend")

    def make(chance, seconds):
        charged = {"budget": "spend", "cost": {"usd": 1}, "tenant": "a"}
        past.job(seconds, **(charged if 20 < past.now < 80 else {}))

    return make


def declared_limits(past):
    past.declare(capacity=8, backfill=True)
    past.hire("worker", timeout=31)
    past.at(2000, past.workers.clear)
    past.at(2000, past.kernel.unregister_worker, "worker")
    return lambda chance, seconds: past.job(seconds, weight=chance.choice([1, 2, 8]))


def hosts_and_gangs(past):
    past.declare(per_host=4, hosts={"h1": {"tags": ["big"], "capacity": 6}})
    past.hire("worker", "h1")
    past.hire("other", "h2")
    kinds = [{}, {"weight": 3}, {"requires": ["big"]}, {"hosts": 2, "weight": 2}]
    return lambda chance, seconds: past.job(seconds, **chance.choice(kinds))


def few_workers(past):
    past.declare(capacity=50)
    past.hire("worker", places=3)
    return lambda chance, seconds: past.job(seconds)


def a_late_worker(past):
    past.declare(capacity=4)
    past.hire("worker", resources=["default"])
    past.at(70, past.hire, "late")
    return lambda chance, seconds: past.job(seconds)


MIXES = [
    *(tenants, rates, budget, keys_and_dependencies, also, tickets_that_give_up),
    *(retries_and_sleeps, changes, backfill_and_preemption, declared_limits, hosts_and_gangs),
    *(slow_victims, a_passing_budget, few_workers, a_late_worker),
]


def live_through(past, mix, until=1e9):
    make = mix(past)
    if "worker" not in past.workers:
        past.hire("worker", "h1")
    past.busy(JOBS, make)
    past.run(until)


@pytest.mark.parametrize(
    "mix",
    [mix if mix in MIXES[::4] else pytest.param(mix, marks=pytest.mark.slow) for mix in MIXES],
)
def test_under_its_own_settings_history_is_replayed_exactly(past, co, mix):
    live_through(past, mix)
    study = co.simulate("gpu", since=past.start)
    assert past.waits()[0] > 3
    assert figures(study.was) == close_to(past.waits())
    assert figures(study.replayed) == close_to(past.waits()) == figures(study)
    for key in (
        "never_started",
        "lost_attempts",
        "lost_slot_seconds",
        "slot_seconds",
        "peak_slots",
    ):
        assert study.replayed[key] == close_to(study.was[key]), key
    assert MISFIT not in study.caveats
    assert any("concurrency=unlimited" in text for text in study.caveats) == (mix is few_workers)


def test_a_prediction_is_what_then_happens(past, co):
    def make(resource):
        return lambda chance, seconds: past.job(
            seconds, resource=resource, tenant=chance.choice("ab"), weight=chance.choice([1, 2])
        )

    past.declare(capacity=3)
    past.declare("more", capacity=6)
    past.declare("fair", capacity=6, fair_share=True, tenants={"a": {"share": 4, "slot_limit": 5}})
    for resource in ("gpu", "more", "fair"):
        past.hire(resource, resources=[resource])
        past.busy(20, make(resource), over=40)
    past.run()

    curve = co.simulate("gpu", since=past.start, settings={"capacity": [3, 6]}).curve
    assert [point["settings"] for point in curve] == [{"capacity": 3}, {"capacity": 6}]
    assert [figures(point) for point in curve] == [close_to(past.waits(r)) for r in ("gpu", "more")]
    asked = {"Capacity": 6, "fair-share": True, "tenants.a.share": 4, "tenants.a.slot_limit": 5}
    study = co.simulate("gpu", since=past.start, settings=asked)
    assert figures(study) == close_to(past.waits("fair"))
    by_tenant = past.kernel.rows("""
        select tenant, extract(epoch from avg(waited))::float from coordinator.history
        where resource = 'fair' group by 1 order by 1""")
    assert {t["tenant"]: t["mean_wait"] for t in study.tenants} == close_to(dict(by_tenant))
    assert any("If they cannot, set concurrency" in text for text in study.caveats)


def test_work_from_before_the_period_takes_slots_and_work_that_still_runs_counts(past, co):
    past.declare(capacity=1)
    past.hire("worker")
    for when, seconds in [(0, 30), (5, 10), (20, 100), (25, 1)]:
        past.at(when, past.job, seconds)
    past.at(50, lambda: None)
    past.run(until=51)
    study = co.simulate("gpu", since=past.start + timedelta(seconds=10))
    # One waited from 20 to 40, and one has waited since 25.
    assert figures(study.was) == close_to((22.5, 24.75, 1)) == figures(study.replayed)
    assert study.was["never_started"] == study.replayed["never_started"] == 1
    more = co.simulate("gpu", since=past.start + timedelta(seconds=10), settings={"capacity": 4})
    assert (*figures(more), more.never_started) == close_to((0, 0, 2, 0))
    assert study.was["slot_seconds"] == close_to(20 + 10 + 10)
    assert study.was["slot_use"] == close_to(1)
    assert "Requests that still run (1) are taken to end now." in study.caveats
    assert "Requests that never started (1) are given their task's median run." in study.caveats
    early = co.simulate("gpu", since=past.start, until=past.start + timedelta(seconds=6))
    assert figures(early) == close_to((12.5, 23.75, 2))


def test_tickets_of_a_host_that_is_taken_away_go_elsewhere(past, co):
    past.declare(per_host=1)
    for host in ("h1", "h1", "h2"):
        past.at(0, past.ticket, 10, host=host)
    past.run()
    study = co.simulate("gpu", since=past.start, settings={"hosts": [1, 2]})
    assert [point["mean_wait"] for point in study.curve] == close_to([10, 10 / 3])


def test_added_hosts_are_like_the_most_used_unless_they_are_set(past, co):
    past.declare(per_host=1, hosts={"h1": {"tags": ["a100"]}})
    past.hire("worker", "h1")
    for _ in range(2):
        past.at(0, past.job, 10, requires=["a100"])
    past.run()
    for asked, waits in [({}, [5, 0]), ({"hosts.new-1.tags": ["none"]}, [5, 5])]:
        study = co.simulate("gpu", since=past.start, settings={"hosts": [1, 2], **asked})
        assert [point["mean_wait"] for point in study.curve] == close_to(waits)


def test_changes_that_no_request_met_are_not_replayed(past, co):
    past.declare(capacity=1)
    past.at(0, past.ticket, 100)
    for number in range(1, 9):
        past.at(number, past.kernel.set_tenant, "gpu", f"t{number}", slot_limit=1)
    past.at(10, past.ticket, 10, tenant="t1")
    past.at(200, past.kernel.pause, "gpu")
    past.run()
    [period] = read_history(co._core, "gpu", past.start, None, lambda _: None).periods
    assert period.settings["resources"]["gpu"]["tenants"] == {"t1": {"slot_limit": 1}}


def test_it_says_when_the_rules_do_not_explain_the_past(past, co):
    past.declare(capacity=1)
    past.at(0, past.ticket, 1)
    past.run()
    past.kernel.run("update coordinator._history set ready_at = ready_at - interval '1 minute'")
    assert co.simulate("gpu", since=past.start - timedelta(hours=1)).caveats[0] == MISFIT


def test_a_reader_can_simulate_in_a_read_only_session_and_sees_no_key(past, dsn_as, one_server):
    past.declare(capacity=2)
    past.hire("worker")
    for _ in range(2):
        past.at(0, past.job, 10, serial_key="secret", metadata={"a": "secret"})
    past.run()
    past.kernel.run(
        f"alter database {past.kernel.conn.info.dbname} set default_transaction_read_only = on"
    )
    dsn = dsn_as("reader")
    with Coordinator(dsn) as reader, pooling.connect(dsn) as conn:
        study = reader.simulate("gpu", since=past.start)
        [(page,)] = conn.execute("select coordinator.replay_demand('{gpu}', 'ended')")
    assert study.was["mean_wait"] == close_to(5)
    assert "Serial keys are left out, since this role may not read payloads." in study.caveats
    assert len(page["rows"]) == 2
    assert "secret" not in str(page)


def test_it_works_over_http_and_when_awaited(past, service, one_server):
    past.declare(capacity=1)
    past.at(0, past.ticket, 10)
    past.at(4, past.ticket, 10)
    past.run()

    async def ask():
        async with AsyncCoordinator(service.url, token=service.token("operator")) as co:
            return await co.simulate("gpu", since=past.start, settings={"capacity": 2})

    study = asyncio.run(ask())
    assert (study.was["mean_wait"], study.mean_wait) == close_to((3, 0))
    client = service.client(service.token("client", "acme"))
    assert (
        client.post(
            "/v1/sql/functions/replay_settings", json={"arguments": {"names": ["gpu"]}}
        ).status_code
        == 403
    )


@pytest.mark.slow
def test_pages_miss_no_attempt_that_ended_in_the_same_instant(past, co):
    past.declare(unlimited=True)
    past.kernel.run("""
        select coordinator.enqueue('t', resource => 'gpu') from generate_series(1, 5200);
        select coordinator.enqueue('t', resource => 'default') from generate_series(1, 5200)""")
    past.hire("worker")
    jobs = past.kernel.exchange("worker", want=5100).jobs
    past.clock.advance(5)
    past.kernel.exchange(
        "worker", Jsonb([{"id": j["id"], "token": j["token"]} for j in jobs]), 0, 5100
    )
    past.clock.advance(5)
    demand = read_history(co._core, "gpu", past.start, None, lambda _: None)
    assert (len(demand.requests), len(demand.attempts)) == (5200, len(jobs))


def test_there_must_be_something_to_replay(co):
    with pytest.raises(UnknownResource, match="'gpu'"):
        co.simulate("gpu", since=timedelta(days=1))
    with pytest.raises(InvalidArgument, match="nothing has started on 'default'"):
        co.simulate("default", since=timedelta(days=1))
    with pytest.raises(InvalidArgument, match="say what to replay"):
        co.simulate("default")
    with pytest.raises(InvalidArgument, match="those of a trace"):
        co.simulate("default", since=timedelta(days=1), columns={"weight": "gpus"})


@pytest.mark.slow
def test_a_run_of_real_workers_is_replayed_within_a_tenth(co, dsn):
    co.register_resource("gpu", capacity=4, fair_share=True, tenant_limit=3, rate="40/s burst 4")

    @co.task(resource="gpu")
    def nap(seconds: float) -> None:
        time.sleep(seconds)

    chance = random.Random(1)
    since = datetime.now(UTC)
    co.pause("gpu")
    for _ in range(60):
        options = {"tenant": chance.choice("abc"), "weight": chance.choice([1, 1, 2])}
        options |= chance.choice([{}, {"priority": 5}, {"serial_key": "one"}])
        nap.options(**options).enqueue(seconds=chance.uniform(0.05, 0.25))
    co.resume("gpu")
    co.work(8, until_empty=True)
    study = co.simulate("gpu", since=since)
    assert figures(study.replayed) == pytest.approx(figures(study.was), rel=0.1)
