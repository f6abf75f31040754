"""Budgets that bind without the caller's help: a resource's, and the guess at a missing cost."""

import pytest

from tests.gates.test_budgets import refused


@pytest.fixture(autouse=True)
def api(db):
    db.set_budget("spend", {"usd": 10})
    db.register_resource("api", unlimited=True, budget="spend")


def test_a_resources_budget_binds_what_waits_and_is_paid_once(db):
    db.register_resource("gpu", capacity=1)
    first, second = db.ask("gpu", cost={"usd": 6}), db.ask("gpu", cost={"usd": 6})
    db.register_resource("gpu", budget="spend")
    both = db.ask(cost={"usd": 5}, budget="spend")
    db.end(first)
    assert (db.granted(both, second), db.used()) == ([True, False], {"usd": 5})
    assert 'budget "spend" has too little usd left' in db.why(second.id).reason
    refused(lambda: db.ask(cost={"usd": 11}), "22023", "can never be admitted")

    db.end(both, usd=1)
    assert db.granted(second) == [True]
    refused(lambda: db.drop_budget("spend"), "22023", "has the budget")
    refused(lambda: db.register_resource("gpu", budget="none"), "CO011", "unknown budget")
    db.register_resource("gpu", reset=["budget"])
    db.end(second, usd=2)  # it was charged, and so is settled
    db.ask("gpu", cost={"usd": 100})
    assert db.used() == {"usd": 3}


def test_a_resource_in_also_has_its_budget_paid(db):
    db.register_resource("plain", unlimited=True)
    db.register_resource("twin", unlimited=True, budget="spend")
    ticket = db.ask("plain", also={"api": 1, "twin": 1}, cost={"usd": 6})
    late = db.ask("plain", also={"api": 1}, cost={"usd": 6})
    assert (db.granted(ticket, late), db.used()) == ([True, False], {"usd": 6})
    db.end(ticket, usd=2)
    assert (db.granted(late), db.used()) == ([True], {"usd": 8})


def test_requests_without_a_tenant_share_one_account(db):
    db.set_budget("each", {"requests": 1}, per_tenant=True)
    db.register_resource("api", budget="each")
    assert db.granted(db.ask(), db.ask(), db.ask(tenant="a")) == [True, False, True]


def test_a_request_without_a_cost_is_charged_what_its_like_have_used(db):
    for used in (1, 3):
        db.end(db.ask(), usd=used)
    db.end(db.ask(cost={"usd": 0}), usd=0)  # it stated its cost, and teaches nothing
    tickets = [db.ask(cost={"tokens": 5}) for _ in range(4)]
    assert (db.granted(*tickets), db.used()) == ([True, True, True, False], {"usd": 10})
    assert "such requests have lately used" in db.why(tickets[3].id).reason
    assert db.granted(db.ask(tenant="b")) == [True]

    db.end(tickets[0], usd=0.5)  # the mean is now 1.5, which just fits
    assert (db.granted(tickets[3]), db.used()) == ([True], {"usd": 10})


def test_a_guess_that_falls_wakes_what_it_held_back(db):
    first, second = db.ask(), db.ask()
    db.end(first, usd=6)
    waiting = db.ask()
    assert db.granted(waiting) == [False]
    db.end(second, usd=0)  # no refund
    assert (db.granted(waiting), db.used()) == ([True], {"usd": 9})


def test_those_that_began_before_anything_was_known_count_at_the_guess(db):
    first, *others = (db.ask() for _ in range(5))
    db.end(first, usd=2)
    waiting = db.ask()
    assert (db.granted(waiting), db.used()) == ([False], {"usd": 2})
    db.end(others[0])  # with no report, and so for nothing
    assert db.granted(waiting) == [True]


def test_clearing_a_debt_forgets_the_report_behind_it(db):
    db.end(db.ask(), usd=10**9)
    waiting = db.ask()
    assert db.granted(waiting) == [False]
    db.clear_debt("spend", used={"usd": 1})
    assert (db.granted(waiting), db.used()) == ([True], {"usd": 1})


def test_no_guess_takes_a_job_past_the_limit(db):
    db.register_worker("w", ["api"], {"work": {}})
    db.enqueue("work", {}, "api"), db.enqueue("work", {}, "api")
    [job] = db.exchange("w", "[]", 1, 0).jobs
    finished = [{"id": job["id"], "token": job["token"], "usage": {"usd": 6}}]
    assert (db.exchange("w", finished, 1, 1).jobs, db.used()) == ([], {"usd": 6})


def test_taking_a_budget_off_frees_those_that_slept_behind_one_that_names_it(db):
    db.ask(cost={"usd": 10})
    waiting = [db.ask(cost={"usd": 1}, budget="spend"), db.ask(cost={"usd": 1})]
    waiting += [db.ask(cost={"usd": 1}, owner=str(number)) for number in range(20)]
    db.register_resource("api", reset=["budget"])
    assert db.granted(*waiting) == [False] + [True] * 21


def test_the_first_report_makes_no_sleeper_look_forgotten(db):
    first = db.ask()
    db.ask(cost={"usd": 8}), db.ask(cost={"usd": 8})
    db.end(first, usd=1)
    assert db.recover().actions == []


def test_a_guess_that_falls_wakes_those_of_a_resource_in_also(db):
    db.set_budget("other", {"usd": 100})
    db.register_resource("gpu", unlimited=True, budget="other")
    first, second = db.ask(), db.ask("gpu", also={"api": 1})
    db.end(first, usd=6)
    waiting = db.ask()
    assert db.granted(waiting) == [False]
    db.end(second, usd=0)
    assert db.granted(waiting) == [True]


def test_midnight_pays_off_a_workspaces_first_debt(db, clock):
    db.set_budget("daily", {"usd": 10}, period="day")
    db.register_resource("api", budget="daily")
    db.set_workspace("acme")
    db.end(db.ask(tenant="acme", cost={"usd": 8}), usd=15)
    assert db.used() == {"usd": 8, "acme:usd": 15}
    clock.advance(24 * 3600)
    assert db.used() == {}
    assert db.granted(db.ask(tenant="acme", cost={"usd": 10})) == [True]
