from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import psycopg
import pytest

DAY = 86400


def refused(call, sqlstate, cause):
    with pytest.raises(psycopg.Error, match=cause) as caught:
        call()
    assert caught.value.sqlstate == sqlstate


def test_a_reservation_is_whole_idempotent_and_never_past_the_limit(db):
    db.set_budget("b", {"calls": 10, "usd": 1, "retries": None})
    assert db.reserve("b", "r1", {"calls": 2, "usd": 0.1 + 0.2}).granted == {"calls": 2, "usd": 0.3}
    assert db.reserve("b", "r1", {"usd": 0.3, "calls": 2.0}).granted == {"calls": 2, "usd": 0.3}
    refused(lambda: db.reserve("b", "r1", {"calls": 3}), "CO012", "made with other charges")
    refused(lambda: db.reserve("b", "r2", {"calls": 1, "usd": 0.8}), "CO010", "usd left: 0.3 of 1")
    refused(lambda: db.reserve("b", "r2", {"call": 1}), "22023", "has only: calls, retries, usd")
    refused(lambda: db.reserve("b", "r2", {"calls": 0}), "22023", "above 0")
    refused(lambda: db.reserve("b", "r2", {"calls": "1"}), "22023", "must hold numbers")
    refused(lambda: db.reserve("b", "r2", {"calls": 2}, up_to={"calls": 1}), "22023", "at least")
    refused(lambda: db.reserve("c", "r2", {"calls": 1}), "CO011", "unknown budget")
    refused(lambda: db.set_budget("b", {"calls": 1}, period="day"), "22023", "drop it to change")
    refused(lambda: db.set_budget("c", {"calls": 1}, period="year"), "22023", "day or month")
    refused(lambda: db.set_budget("c", {"calls": 1}, time_zone="Mars"), "22023", "time zone")
    assert db.used() == {"calls": 2, "usd": 0.3}

    blocks = [db.reserve("b", id, {"calls": 1}, up_to={"calls": 6}).granted for id in "xyx"]
    assert blocks == [{"calls": 6}, {"calls": 1}, {"calls": 6}]
    assert db.reserve("b", "r2", {"retries": 10**12}).granted == {"retries": 10**12}


def test_settlement_refunds_or_runs_up_a_debt(db):
    db.set_budget("b", {"usd": 10})
    db.reserve("b", "under", {"usd": 6})
    db.reserve("b", "over", {"usd": 4})
    db.settle("b", "under", {"usd": 1})
    for _ in range(2):
        assert db.settle("b", "over", {"usd": 12}).used == {"usd": 12}
    refused(lambda: db.settle("b", "over", {"usd": 2}), "CO012", "settled with other amounts")
    refused(lambda: db.settle("b", "none", {"usd": 2}), "CO013", "no reservation")
    refused(lambda: db.reserve("b", "more", {"usd": 1}), "CO010", "13 of 10")
    assert db.rows("select used, remaining, debt from coordinator.budgets") == [(13, 0, 3)]
    assert db.rows("select reservation, reserved, used from coordinator.charges order by id") == [
        ("under", 6, 1),
        ("over", 4, 12),
    ]


def test_a_period_renews_at_local_midnight_and_carries_debt(db, clock):
    clock.advance((datetime(2031, 3, 29, 12, tzinfo=UTC) - clock.now).total_seconds())
    db.register_resource("api", unlimited=True)
    db.set_budget("daily", {"usd": 10}, period="Day", time_zone="Europe/Paris")
    db.set_budget("monthly", {"eur": 10}, period="month")
    db.reserve("monthly", "all", {"eur": 10})
    db.reserve("daily", "stale", {"usd": 2})
    db.end(db.ask(budget="daily", cost={"usd": 5}), usd=15)
    waiting = db.ask(budget="daily", cost={"usd": 4})
    why = db.why(waiting.id)
    # The first new day leaves 3; the clocks go forward in it.
    assert (why.gate, why.estimated_start) == ("budget", datetime(2031, 3, 30, 22, tzinfo=UTC))
    assert waiting.details["wake_in"] == 34 * 3600

    clock.advance(11 * 3600)
    db.settle("daily", "stale", {"usd": 0})  # yesterday's refund is no gift to today
    assert db.used() == {"usd": 7, "eur": 10}
    assert db.admission_status(waiting.id).status == "queued"
    clock.advance(23 * 3600)
    assert db.admission_status(waiting.id).status == "admitted"
    assert db.used() == {"usd": 4, "eur": 10}
    clock.advance(26 * 3600)
    assert db.used() == {}


def test_each_tenant_has_its_own_account(db):
    db.register_resource("api", unlimited=True)
    db.set_budget("b", {"requests": 1}, per_tenant=True)
    db.set_budget("b", {"requests": 2}, tenant="big")
    tickets = [db.ask(budget="b", tenant=name) for name in ("a", "a", "big", "big", "big")]
    assert db.granted(*tickets) == [True, False, True, True, False]
    assert db.why(tickets[1].id).estimated_start is None
    refused(lambda: db.ask(budget="b"), "22023", "say which tenant")
    refused(lambda: db.ask(budget="c"), "CO011", "unknown budget")
    refused(lambda: db.ask(budget=[["b"]]), "22023", "must be a name")
    refused(lambda: db.ask(budget="b", tenant="a", cost={"requests": 2}), "22023", "never be")
    db.set_budget("b", {"requests": 2})
    assert db.granted(*tickets) == [True, True, True, True, False]
    db.drop_budget("b")
    assert db.granted(tickets[4]) == [True]
    assert db.rows("select count(*) from coordinator.charges") == [(4,)]
    db.set_budget("b", {"requests": 1})
    assert db.used() == {}


def test_a_refund_admits_what_waits_on_another_resource(db):
    db.register_resource("api", unlimited=True)
    db.register_worker("w", ["default"], {"t": {}})
    db.set_budget("b", {"tokens": 100})
    db.set_budget("count", {"requests": 9})
    holder = db.ask(budget="b", cost={"tokens": 90})
    db.enqueue("t", options={"budget": ["count", "b"], "cost": {"tokens": 50}})
    assert db.exchange("w", want=1).jobs == []
    assert db.used() == {"tokens": 90}
    db.end(holder, input_tokens=15, output_tokens=5)
    assert db.used() == {"tokens": 70, "requests": 1}
    [job] = db.exchange("w", want=1).jobs
    failure = {"id": job["id"], "token": job["token"], "state": "failed", "retry": False}
    db.exchange("w", [failure], seen=1)
    query = "select attempt, used from coordinator.charges where kind = 'tokens' order by id"
    assert db.rows(query) == [(1, 20), (1, 50)]


def test_an_open_reservation_stalls_neither_release_nor_other_requests(db, other_db, clock):
    db.register_resource("api", unlimited=True)
    db.set_budget("b", {"usd": 10})
    holder = db.ask(budget="b", cost={"usd": 9})
    with other_db.conn.transaction():
        other_db.reserve("b", "open", {"usd": 1})
        waiting = db.ask(budget="b", cost={"usd": 1})
        db.end(holder, usd=2)
        assert db.granted(waiting, db.ask()) == [False, True]
    assert db.admission_status(waiting.id).status == "admitted"
    assert db.used() == {"usd": 4}


def test_racing_reservations_and_admissions_spend_exactly_the_limit(db, connect):
    db.set_budget("b", {"requests": 40})
    for resource in "01":
        db.register_resource(resource, unlimited=True)

    def spend(name, conn):
        mine, granted = type(db)(conn), 0
        for n in range(15):
            try:
                granted += mine.reserve("b", f"{name}/{n}", {"requests": 1}).granted["requests"]
            except psycopg.Error as error:
                if error.sqlstate != "CO010":
                    raise
            mine.ask(str(n % 2), budget="b")
        return granted

    with ThreadPoolExecutor() as pool:
        reserved = sum(pool.map(spend, "wxyz", [connect() for _ in range(4)]))
    assert reserved + len(db.rows("select from coordinator.leases")) == 40
    assert db.used() == {"requests": 40}


@pytest.mark.direct
def test_maintenance_prunes_old_charges_and_ended_trees(db, clock):
    db.set_budget("b", {"usd": 10})
    db.reserve("b", "old", {"usd": 1})
    db.conn.execute("set search_path = coordinator")
    db.rows("""select _reserve(_root_budget(root, '{"call": 5}'), null, 'r', '{"call": 2}')
        from generate_series(1, 2) root""")
    assert db.rows("select _retire_root_budget(1)") == [(True,)]
    db.conn.execute("reset search_path")
    clock.advance(63 * DAY)
    db.maintain()
    assert db.rows("select root_id from coordinator.charges") == [(2,)]
    assert db.used() == {"usd": 1, "call": 2}
