"""What one workspace reports holds the others back for a minute at most."""

import random

import psycopg
import pytest

DAY = 86400


@pytest.fixture(autouse=True)
def workspaces(db, clock):
    db.set_workspace("acme")
    db.set_workspace("globex")


def wait_of(db, clock, tenant, **options):
    """How long a new request would wait."""
    ticket = db.ask(tenant=tenant, **options)
    if ticket.status == "admitted":
        db.end(ticket, "cancelled")
        return 0
    start = db.why(ticket.id).estimated_start
    db.cancel(ticket.id)
    return (start - clock.now).total_seconds()


def holds(db):
    return db.rows("select tenant, kind from coordinator.holds order by 1, 2")


def test_backpressure_holds_the_others_for_one_minute_however_often_it_is_repeated(db, clock):
    db.register_resource("api", rate="500/min")
    lease = db.ask(tenant="acme")
    waits = []
    for _ in range(30):
        db.report_backpressure(lease.id, lease.token, DAY)
        waits.append(wait_of(db, clock, "globex"))
        clock.advance(25)
    assert waits == [60, 35, 10] + [0] * 27
    assert wait_of(db, clock, None) == 0
    assert wait_of(db, clock, "acme") == DAY - 25
    assert holds(db) == [("acme", "backpressure")]

    ticket = db.ask(tenant="acme")
    assert (db.why(ticket.id).gate, 'workspace "acme"' in db.why(ticket.id).reason) == (
        "backpressure",
        True,
    )
    assert db.clear_hold("api", "globex").cleared == 0
    assert db.granted(ticket) == [False]
    assert db.clear_hold("api", "acme").cleared == 1
    assert (db.granted(ticket), holds(db)) == ([True], [])
    assert db.rows("select part from coordinator.changes where setting = 'hold'") == [("acme",)]


def test_a_new_lease_for_each_report_earns_no_more_until_it_has_been_quiet(db, clock):
    db.register_resource("api", rate="500/min")
    waits = []
    for pause in (59, 59, 59, 59 + 600, 0):
        lease = db.ask(tenant="acme")
        db.report_backpressure(lease.id, lease.token, 59)
        waits.append(wait_of(db, clock, "globex"))
        clock.advance(pause)
    assert waits == [59, 1, 0, 0, 59]


def test_a_tenant_that_is_no_workspace_is_believed_until_an_operator_says_otherwise(db, clock):
    db.register_resource("api", rate="500/min, 100 tokens/s")
    lease = db.ask(tenant="ours")
    db.report_backpressure(lease.id, lease.token, DAY)
    db.end(lease, tokens=10**12)
    assert wait_of(db, clock, "globex") > DAY
    assert holds(db) == [(None, "backpressure"), (None, "debt")]
    assert db.clear_hold("api").cleared == 2
    assert wait_of(db, clock, "globex") == 0


@pytest.mark.parametrize("rate", ["90k tokens/min", "1500 tokens/s", "1m tokens/day"])
def test_usage_beyond_belief_falls_on_the_workspace(db, clock, rate):
    db.register_resource("api", rate=rate)
    leases = [db.ask(tenant="acme") for _ in range(12)]
    waited = []
    for lease in leases:
        db.end(lease, input_tokens=10**12)
        waited.append(wait_of(db, clock, "globex", cost={"tokens": 1500}))
        clock.advance(20)
    assert max(waited) <= 60
    assert waited[4:] == [0] * 8
    assert holds(db) == [("acme", "debt")]
    ticket = db.ask(tenant="acme")
    assert 'workspace "acme" on "api" has a debt' in db.why(ticket.id).reason
    db.set_rate("api", "9/s", per_tenant=True)
    db.set_rate("api", per_tenant=True)
    assert db.admission_status(ticket.id).status == "queued"
    db.clear_hold("api", "acme")
    assert db.granted(ticket) == [True]


def test_a_trickle_of_usage_does_not_starve_one_who_waits(db, clock):
    db.register_resource("api", rate="100 tokens/s burst 5000")
    leases = [db.ask(tenant="acme") for _ in range(20)]
    db.end(leases.pop(), tokens=5000)
    ticket = db.ask(tenant="globex", cost={"tokens": 2000})
    for lease in leases[:9]:
        clock.advance(10)
        db.end(lease, tokens=1000)
    assert db.granted(ticket) == [True]


def test_ordinary_usage_counts_for_everybody(db, clock):
    db.register_resource("api", rate="1m tokens/day")
    for tenant in ("acme", "globex", "acme"):
        db.end(db.ask(tenant=tenant), tokens=300_000)
    db.end(db.ask(tenant="acme", cost={"tokens": 90_000}), tokens=40_000)
    assert db.available() == {"1m tokens/day": 60_000}
    assert holds(db) == []


def test_a_workspace_slows_its_own_adaptive_rate_and_the_others_once(db, clock):
    db.register_resource("api", adaptive=True)
    lease = db.ask(tenant="acme")
    for _ in range(10):
        clock.advance(700)
        assert db.take_permit(lease.id, lease.token).status == "granted"
        rate = db.report_backpressure(lease.id, lease.token).rate
    assert (rate, db.learned(), holds(db)) == (0.1, 2.5, [("acme", "slowed")])
    assert [db.suggested_parallelism("api", t)[0] for t in ("acme", "globex")] == [1, 3]


def test_waiting_for_permits_keeps_the_others_out_for_a_minute(db, clock):
    db.register_resource("api", rate="1m tokens/day")
    lease = db.ask(tenant="acme")
    db.end(db.ask(tenant="acme"), tokens=1)
    db.ask(cost={"tokens": 500_000})
    waits = []
    for _ in range(4):
        assert db.take_permit(lease.id, lease.token, {"tokens": 900_000}).status == "wait"
        waits.append(wait_of(db, clock, "globex", cost={"tokens": 10}))
        clock.advance(30)
    assert waits == [60, 30, 0, 0]


def test_a_stream_of_permits_gives_way_after_a_minute(db, clock):
    db.register_resource("api", rate="1/10s")
    lease = db.ask(tenant="acme")
    db.take_permit(lease.id, lease.token)
    ticket = db.ask(tenant="globex")
    for _ in range(7):
        clock.advance(10)
        db.take_permit(lease.id, lease.token)
        db.take_permit(lease.id, lease.token)
    assert db.granted(ticket) == [True]


@pytest.mark.parametrize("seed", range(4))
def test_no_mix_of_reports_keeps_another_waiting_for_over_a_minute(db, clock, seed):
    dice = random.Random(seed)
    rate = dice.choice(["600/min, 90k tokens/min", "10/s, 1000 tokens/s", "600/min, 1m tokens/day"])
    db.register_resource("api", rate=rate, adaptive=seed % 2 == 1)
    leases = []
    for _ in range(25):
        leases.append(db.ask(tenant="acme"))
        clock.advance(0.25)
    ticket, asked_at = None, clock.now
    while leases:
        lease = leases[-1]
        match dice.randrange(4):
            case 0:
                db.report_backpressure(lease.id, lease.token, dice.choice([None, 5, 59, DAY]))
            case 1:
                db.take_permit(lease.id, lease.token, {"tokens": dice.choice([0, 1000])})
            case _:
                db.end(leases.pop(), tokens=dice.choice([0, 900, 50_000, 10**12]))
        if ticket is None:
            ticket, asked_at = db.ask(tenant="globex"), clock.now
        clock.advance(dice.choice([0, 1, 20]))
        if db.admission_status(ticket.id).status == "admitted":
            ticket = None
        else:
            assert (clock.now - asked_at).total_seconds() <= 60


def test_a_held_workspace_gets_no_machines(db, clock):
    db.register_resource("api", rate="500/min")
    lease = db.ask(tenant="acme")
    db.report_backpressure(lease.id, lease.token, DAY)
    for tenant in ("acme", "globex"):
        db.enqueue("t", resource="api", options={"labels": ["x"], "tenant": tenant})
    clock.advance(61)
    assert db.rows("select workspace, admissible from coordinator.demand") == [
        ("acme", 0),
        ("globex", 1),
    ]


@pytest.mark.parametrize("way", ["settlement", "usage"])
def test_use_past_a_common_budget_is_the_workspaces_own_debt(db, clock, way):
    db.register_resource("api")
    db.set_budget("spend", {"usd": 100}, period="day")
    for reservation, used in (("a", 30), ("b", 10**12)):
        if way == "usage":
            db.end(db.ask(tenant="acme", budget="spend", cost={"usd": 1}), usd=used)
        else:
            db.reserve("spend", reservation, {"usd": 1}, "acme")
            db.settle("spend", reservation, {"usd": used}, "acme")
    assert db.used() == {"usd": 31, "acme:usd": 10**12 + 30}
    assert holds(db) == [("acme", "debt")]
    assert db.reserve("spend", "c", {"usd": 60}, "globex").granted == {"usd": 60}
    with pytest.raises(psycopg.Error, match="its own debt"):
        db.reserve("spend", "d", {"usd": 1}, "acme")
    ticket = db.ask(tenant="acme", budget="spend", cost={"usd": 1})
    assert "its own debt" in db.why(ticket.id).reason

    assert db.clear_debt("spend", "acme").cleared == 1
    assert (db.granted(ticket), db.used(), holds(db)) == ([True], {"usd": 92}, [])


def test_an_operator_forgives_a_debt_or_says_what_was_used(db):
    db.set_budget("spend", {"usd": 100}, per_tenant=True)
    for tenant in ("acme", "globex"):
        db.reserve("spend", "a", {"usd": 1}, tenant)
        db.settle("spend", "a", {"usd": 500}, tenant)
    assert db.clear_debt("spend", "acme", {"usd": 5}).cleared == 1
    assert db.used() == {"acme:usd": 5, "globex:usd": 500}
    assert db.clear_debt("spend").cleared == 1
    assert db.used() == {"acme:usd": 5, "globex:usd": 100}
    with pytest.raises(psycopg.Error, match="goes with a tenant"):
        db.clear_debt("spend", used={"usd": 5})
