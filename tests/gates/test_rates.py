import json
from datetime import timedelta

import psycopg
import pytest

SPELLINGS = {
    "60/min": [("requests", 60, 60, 60)],
    "\ufeff 60\u00a0Requests PER Minute\r\n": [("requests", 60, 60, 60)],
    "1,000/day; 60 RPM": [("requests", 60, 60, 60), ("requests", 1000, 86400, 1000)],
    "90k tokens/min burst 5k,10/5s": [("requests", 10, 5, 10), ("tokens", 90000, 60, 5000)],
    "2M tpm": [("tokens", 2e6, 60, 2e6)],
    "0.5/s": [("requests", 0.5, 1, 1)],
    "3 calls every 2 hours": [("requests", 3, 7200, 3)],
    "5/s burst 2,60/m": [("requests", 5, 1, 2), ("requests", 60, 60, 60)],
    "4 megabytes / 100ms": [("megabytes", 4, 0.1, 4)],
}
BAD_RATES = {
    "fast": "cannot read the rate",
    "60": "cannot read the rate",
    "-1/s": "cannot read the rate",
    "": "must not be empty",
    "0/s": "pause the resource",
    "5/fortnight": 'unknown period "fortnight"',
    "5/0s": "from 1 ms",
    "1,5/s": "ambiguous",
    "0,500/s": "ambiguous",
    "5/s burst 0.5": "nothing could be admitted",
    "5/min, 6/60s": "same unit over the same period",
}


def after(clock, moment):
    return round((moment - clock.now).total_seconds(), 3)


def test_rates_are_read_as_people_write_them_or_refused_with_the_cause(db):
    query = "select unit, amount, date_part('epoch', period), burst from coordinator.rates"
    for text, rules in SPELLINGS.items():
        db.register_resource("api", rate=text)
        assert sorted(db.rows(query)) == rules, text
    for text, cause in BAD_RATES.items():
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
            db.register_resource("new", rate=text)
    for settings, cause in [
        ({"burst": 5}, "a burst needs a rate"),
        ({"rate": "1/s", "burst": "NaN"}, "burst must be"),
        ({"rate": "1/s", "step": 1}, "only for an adaptive rate"),
        ({"adaptive": True, "min_rate": 9, "max_rate": 2}, "min_rate <= initial_rate"),
    ]:
        with pytest.raises(psycopg.errors.InvalidParameterValue, match=cause):
            db.set_rate("api", **settings)
    assert db.rows("select name from coordinator.resources") == [("api",), ("default",)]


def test_a_burst_goes_at_once_and_the_rest_when_due(db, clock):
    db.register_resource("api", rate="60/min, 4/day", burst=2)
    tickets = [db.ask() for _ in range(5)]
    assert db.granted(*tickets) == [True, True, False, False, False]
    assert tickets[2].details["wake_in"] == 1
    whys = [db.why(ticket.id) for ticket in tickets[2:]]
    assert [(why.gate, after(clock, why.estimated_start)) for why in whys] == [
        ("rate", 1),
        ("rate", 2),
        ("rate", 21600),
    ]
    assert "60/min" in whys[0].reason

    clock.advance(0.999999)
    assert db.admission_status(tickets[2].id).status == "queued"
    clock.advance(0.000001)
    assert db.admission_status(tickets[2].id).status == "admitted"
    db.register_resource("api", rate="60/min, 4/day", burst=2)  # as each worker does at its start
    assert db.granted(tickets[3]) == [False]
    clock.advance(60)
    assert "4/day" in db.admission_status(tickets[4].id).details["reason"]
    db.register_resource("api", reset=["rate"])
    assert db.granted(*tickets) == [True] * 5
    assert db.available() == {}


def test_an_estimate_is_charged_at_admission_and_settled_at_release(db, clock):
    db.register_resource("api", rate="100/s, 1000 tokens/100s")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="can never be admitted"):
        db.ask(cost={"tokens": 1001})
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="numbers from 0"):
        db.ask(cost={"tokens": -1})
    first = db.ask(estimated_input_tokens=300, max_output_tokens=500)
    second = db.ask(cost={"tokens": 600})
    small = db.ask(cost={"tokens": 1}, agent="late")
    assert db.granted(first, second, small) == [True, False, False]
    assert db.available() == {"100/s": 99, "1000 tokens/100s": 200}

    db.end(first, input_tokens=300, output_tokens=50)
    assert db.granted(second, small) == [True, True]
    db.end(small)
    db.end(second, tokens=749)
    assert db.available()["1000 tokens/100s"] == -100
    assert db.ask().details["wake_in"] == 10


def test_a_tenant_at_its_rate_holds_nobody_else_back(db, clock):
    db.register_resource("api", rate="5/min", tenant_rate="1/min")
    db.set_rate("api", "2/min", tenant="big")
    asked = {name: [db.ask(tenant=name) for _ in range(3)] for name in ("small", "big")}
    assert db.granted(*asked["small"]) == [True, False, False]
    assert db.granted(*asked["big"]) == [True, True, False]
    assert db.granted(db.ask(), db.ask(tenant="new")) == [True, True]
    assert db.why(db.ask(tenant="refused").id).gate == "rate"
    assert db.rows("select from coordinator.rates where tenant = 'refused'") == []
    why = db.why(asked["small"][2].id)
    assert (why.gate, after(clock, why.estimated_start)) == ("tenant_rate", 120)
    clock.advance(30)
    assert db.admission_status(asked["big"][2].id).status == "admitted"
    assert db.granted(asked["small"][1]) == [False]


def test_every_gate_is_charged_or_none(db, clock):
    db.register_resource("gpu", capacity=1, rate="9/day")
    db.register_resource("api", rate="1/min, 100 tokens/day")
    db.set_budget("spend", {"tokens": 100})
    db.ask("api")
    both = db.ask("gpu", also={"api": 1}, budget="spend", cost={"tokens": 30})
    why = db.why(both.id)
    assert (why.gate, after(clock, why.estimated_start)) == ("rate", 60)
    assert db.available() == {"9/day": 9, "1/min": 0, "100 tokens/day": 100}
    assert db.used() == {}
    clock.advance(60)
    assert db.admission_status(both.id).status == "admitted"
    assert db.available() == {"9/day": 8, "1/min": 0, "100 tokens/day": 70}
    assert db.used() == {"tokens": 30}
    db.end(both, tokens=10)
    assert (db.available()["100 tokens/day"], db.used()) == (90, {"tokens": 10})


@pytest.mark.direct
def test_an_idle_worker_is_told_when_the_permit_is_due(db, connect, clock):
    db.register_resource("api", rate="1/7s")
    db.register_worker("w", ["api"], {"t": {}})
    listener = connect()
    listener.execute("select coordinator.listen('w')")
    db.ask()
    db.enqueue("t", resource="api", options={"notify": False})
    clock.advance(2)
    assert db.exchange("w", want=1)[1:4] == ([], [], 5)
    db.set_rate("api", "2/7s")
    heard = [json.loads(note.payload) for note in listener.notifies(timeout=30, stop_after=1)]
    assert {"wake_in": 2.5} in heard
    clock.advance(2.5)
    assert len(db.exchange("w", want=1).jobs) == 1


def test_further_permits_keep_their_place_and_are_settled_with_the_lease(db, clock):
    db.register_resource("api", rate="100 tokens/10s")
    big, cheap = db.ask(cost={"tokens": 60}), db.ask(cost={"tokens": 10})
    assert db.take_permit(big.id, big.token, {"tokens": 10}).status == "granted"
    assert db.take_permit(big.id, big.token, {"tokens": 50})[:2] == ("wait", 3)
    assert db.take_permit(cheap.id, cheap.token, {"tokens": 5})[:2] == ("wait", 3.5)
    newcomer = db.ask(cost={"tokens": 5})
    assert newcomer.details["wake_in"] == 4

    clock.advance(3)
    assert db.take_permit(big.id, big.token, {"tokens": 50}).status == "granted"
    clock.advance(1.5)  # `cheap` never came back
    assert db.admission_status(newcomer.id).status == "admitted"
    db.end(big, tokens=100)
    assert db.available() == {"100 tokens/10s": 30}
    assert db.take_permit(big.id, big.token).status == "lease_lost"
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="does not hold"):
        db.take_permit(cheap.id, cheap.token, resource="default")
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="can never be admitted"):
        db.take_permit(cheap.id, cheap.token, {"tokens": 101})


def test_maintenance_forgets_only_buckets_that_are_full(db, clock):
    db.register_resource("api", tenant_rate="1/min")
    db.set_rate("api", "1/week", tenant="slow")
    db.set_rate("api", adaptive=True, tenant="taught")
    for tenant in ("quick", "slow", "taught"):
        db.end(db.ask(tenant=tenant))
    clock.advance(timedelta(hours=1).seconds)
    db.maintain()
    assert sorted(db.rows("select tenant from coordinator._bucket")) == [("slow",), ("taught",)]
