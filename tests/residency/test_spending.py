"""Calls by token, in SQL: prices, budgets, remote runtimes and holds."""

import hashlib
from decimal import Decimal
from uuid import uuid4

import psycopg
import pytest

from tests.gates.conftest import Kernel
from tests.gates.test_budgets import refused
from tests.residency.fleet import Ticket

URL = "http://127.0.0.1:9/v1"


class Team(Kernel):
    """One token, a local model `small`, and `big` at a provider for 1 and 2 usd a token."""

    def __init__(self, fleet):
        super().__init__(fleet.conn)
        self.clock = fleet.clock
        self.local = fleet.host(100, {"small": {"memory": 1, "parallel": 9}})
        fleet.use("small", keep_alive=-1)
        self.declare(input_price=10**6, output_price=2 * 10**6, cached_input_price=10**5)
        self.key = self.new_key()

    def declare(self, runtime=None, **model):
        given = {"kind": "remote", "url": URL, "models": {"big": model}} | (runtime or {})
        return self.apply({"runtimes": {"cloud": given}})

    def new_key(self, **settings):
        token = self.create_token("client", "acme", "ci", settings=settings)
        return hashlib.sha256(token.secret.encode()).hexdigest()

    def call(self, model="big", tokens=(1, 2), **options):
        counts = {"estimated_input_tokens": tokens[0], "max_output_tokens": tokens[1]}
        options = {"default_lease_ttl": 1000} | counts | options
        return Ticket.through_gateway(self.conn, self.key, model, options=options)

    def calls(self, columns):
        by_token = "coordinator.model_calls where token_id is not null"
        return self.rows(f"select {columns} from {by_token} order by id")

    def report(self, function, ticket, value):
        assert getattr(self, function)(ticket.id, ticket.row.token, value).status == "recorded"


@pytest.fixture
def team(fleet):
    return Team(fleet)


def test_a_call_is_recorded_with_its_token_and_its_cost(team):
    team.end(
        team.call("Library/BIG:latest"), input_tokens=30, cached_input_tokens=10, output_tokens=4
    )
    team.end(team.call("small"), input_tokens=5, output_tokens=5, estimated=1)
    team.end(team.call(), "cancelled")  # it was never sent
    team.call(control=True).release()
    team.call(tokens=(3, 4))
    team.clock.advance(1001)
    team.recover()
    assert team.calls("model, runtime, token_name, cost, currency, estimated") == [
        ("big", "cloud", "ci", 29, "usd", False),
        ("small", "rt", "ci", None, None, True),
        ("big", "cloud", "ci", 0, "usd", False),
        ("big", "cloud", "ci", 11, "usd", True),
    ]
    used = team.rows("""
        select resource, tenant, input_tokens::int, cost
        from coordinator.usage(users => '{ci}') order by resource""")
    assert used == [("inference", "acme", 5, {}), ("runtime:cloud", "acme", 33, {"usd": 40})]


def test_a_call_that_completes_with_no_usage_costs_nothing(team):
    team.set_budget("spend", {"usd": 12})
    team.register_resource("inference", budget="spend")
    team.call().release()
    assert (team.used(), team.calls("cost")) == ({}, [(0,)])


def test_a_price_reaches_any_request_and_any_name_of_the_model(team, fleet):
    team.local.declare({"small": {"memory": 1, "names": {"small": "small", "tiny": "small"}}})
    team.set_model("Small:latest", 0.15, 0.6, currency="EUR")
    team.set_model("tiny", fallbacks=["big"])
    team.set_budget("spend", {"eur": 1})
    ticket = fleet.hold("TINY", budget="spend", estimated_input_tokens=1000, max_output_tokens=1000)
    assert team.used() == {"eur": 0.00075}
    team.end(ticket, input_tokens=1000, output_tokens=10)
    assert team.used() == {"eur": 0.000156}
    query = "select input_price, fallbacks from coordinator.models where model = 'small'"
    assert team.rows(query) == [(Decimal("0.15"), ["big"])]


@pytest.mark.parametrize("carrier", ["inference", "runtime:cloud", "inference:big"])
def test_a_call_waits_for_running_estimates_and_fails_once_the_budget_is_spent(team, carrier):
    team.set_budget("spend", {"usd": 12})
    team.register_resource(carrier, unlimited=True, budget="spend")
    calls = [team.call() for _ in range(4)]
    assert [call.admitted for call in calls] == [True, True, False, False]
    assert "running calls may use less" in team.why(calls[2].id).reason
    team.end(calls[0], input_tokens=1, output_tokens=0)
    assert [call.admitted for call in calls[2:]] == [True, False]
    team.end(calls[1], input_tokens=1, output_tokens=2)
    team.end(calls[2], input_tokens=2, output_tokens=2)
    team.clock.advance(1)
    assert calls[3].poll().details["cause"] == "budget_exhausted"
    refused(team.call, "CO010", "12 of 12 used")
    assert team.call("small").admitted  # it is free


def test_a_guess_alone_gets_no_call_refused_and_nothing_is_granted_past_the_limit(team):
    team.set_budget("spend", {"tokens": 100})
    team.register_resource("inference", budget="spend", rate="500 tokens/hour")
    refused(lambda: team.call("small", (10, 1000)), "CO010", "1010 more asked for")
    first, second = (team.call("small", (10, 1000), open_ended=True) for _ in range(2))
    assert (first.admitted, second.admitted, team.used()) == (True, False, {"tokens": 100})
    team.end(first, input_tokens=10, output_tokens=110)
    assert team.rows("select tenant, debt from coordinator.budgets") == [(None, 20)]


def test_a_guess_does_not_wait_for_calls_that_hold_no_money(team):
    team.set_budget("spend", {"usd": 12, "tokens": None})
    team.register_resource("inference", budget="spend")
    assert team.call("small").admitted
    assert team.call(tokens=(1, 1000), open_ended=True).admitted


@pytest.mark.parametrize("spent", ["one", "two"])
def test_a_call_does_not_wait_for_one_budget_if_another_is_spent(team, spent):
    for name in ("one", "two"):
        team.set_budget(name, {"usd": 8})
    team.register_resource("inference", budget="one")
    team.register_resource("runtime:cloud", budget="two")
    _, waiting = team.call(), team.call()
    team.set_budget(spent, {"usd": 4})
    assert waiting.poll().details["cause"] == "budget_exhausted"


def test_a_call_past_a_limit_of_requests_does_not_wait_for_those_that_run(team):
    team.set_budget("spend", {"requests": 1})
    team.register_resource("inference", budget="spend")
    assert team.call().admitted
    refused(team.call, "CO010", "1 of 1 used")


def test_a_budget_set_on_inference_fails_a_remote_call_that_waits_for_its_slot(team):
    team.set_budget("spend", {"usd": 4})
    team.register_resource("inference", capacity=1)
    running, waiting = team.call(), team.call()
    team.register_resource("inference", budget="spend")
    running.release()
    assert waiting.poll().details.get("cause") == "budget_exhausted"
    assert team.call("small").admitted


def test_a_bound_above_the_burst_puts_no_rate_in_debt(team):
    team.register_resource("inference", rate="1500 tokens/hour")
    ticket = team.call("small", (10, 10**6))
    assert (ticket.admitted, team.available()["1500 tokens/hour"]) == (True, 0)
    team.end(ticket, input_tokens=10, output_tokens=90)
    assert team.available()["1500 tokens/hour"] == 1400


def test_a_models_own_queues_bind_it_under_any_of_its_names(team):
    team.declare(aliases=["large"])
    team.register_resource("inference:LARGE:latest", capacity=2)
    team.register_resource("inference:big", capacity=1)
    assert [team.call(name).admitted for name in ("large", "big", "small")] == [True, False, True]


def test_a_budget_of_money_takes_no_remote_call_without_a_price(team):
    team.set_budget("spend", {"usd": 12})
    team.register_resource("inference", budget="spend")
    for price in ({}, {"input_price": 1, "output_price": 1, "currency": "eur"}):
        team.declare(**price)
        refused(team.call, "CO051", '"big" has no price in usd')
    team.declare(input_price=0, output_price=0)
    assert team.call().admitted


@pytest.mark.parametrize("money", ["eur", "dollars"])
def test_a_price_in_usd_does_not_get_past_a_budget_of_other_money(team, money):
    team.set_budget("spend", {money: 1, "tokens": None})
    team.register_resource("inference", budget="spend")
    refused(team.call, "CO051", f"no price in {money}")
    team.set_budget("spend", {money: 1, "usd": None})
    assert team.call().admitted


def test_a_lost_call_keeps_its_estimate_past_its_time_limit(team):
    team.register_resource("inference", default_time_limit="10 s")
    team.call(tokens=(3, 4))
    for _ in range(2):
        team.clock.advance(1001)
        team.recover()
    assert team.calls("state, cost, estimated") == [("failed", 11, True)]


def test_a_budget_alone_does_not_make_calls_go_one_at_a_time(team):
    team.set_budget("spend", {"usd": 100})
    team.apply({"resources": {"inference:small": {"budget": "spend"}}})
    team.register_resource("inference:big", budget="spend")
    assert all(team.call(model).admitted for model in ("big", "big", "small", "small"))


def test_apply_leaves_the_gateways_queues_their_own_defaults(team):
    query = """select capacity, strict_priority, max_depth from coordinator.resources
        where name in ('inference', 'runtime:cloud')"""
    for given, expected in [
        ({"queue_timeout": "30s"}, (None, True, 512)),
        ({"capacity": 2, "aging": "1m", "max_depth": 9}, (2, False, 9)),
    ]:
        team.apply({"resources": {"inference": given}})
        team.declare(given)
        assert team.rows(query) == [expected] * 2


def test_apply_loses_no_price_to_another_spelling(team):
    price, fallback = {"input_price": 1, "output_price": 1}, {"fallbacks": ["other"]}
    cloud = {"kind": "remote", "url": URL, "models": {"big": price}}
    for settings in (
        {"models": {"small": price, "small:latest": fallback}},
        {"runtimes": {"cloud": cloud}, "models": {"Big": fallback}},
    ):
        with pytest.raises(psycopg.Error, match="together"):
            team.apply(settings)


def test_a_provider_stays_adaptive_unless_it_gets_a_rate(team):
    for runtime, rate in [({"adaptive": True}, 1000), ({"step": 2}, 1000), ({"max_rate": 3}, 3)]:
        team.declare(runtime)
        assert team.learned() == rate
    team.declare({"rate": "5/s"})
    assert team.rows("select rule from coordinator.rates") == [("5/s",)]


def test_the_limits_of_inference_bind_remote_calls_too(team):
    team.register_resource("inference", tenant_rate="5 tokens/hour")
    first, second = team.call(), team.call()
    assert (first.admitted, second.admitted, second.gate) == (True, False, "tenant_rate")
    team.end(first, input_tokens=1, output_tokens=1)
    assert second.admitted


@pytest.mark.parametrize(("model", "other"), [("big", "small"), ("small", "big")])
def test_a_refusal_holds_only_its_runtime(team, model, other):
    team.register_resource("inference", adaptive=True, rate="1000/s")
    before = team.learned()
    team.report("report_inference_backpressure", team.call(model), "3600")
    team.clock.advance(1)
    waiting = team.call(model)
    assert (waiting.gate, team.call(other).admitted) == ("backpressure", True)
    query = "select resource, amount from coordinator.rates where rule = 'adaptive' order by 1"
    assert team.rows(query) == [
        ("inference", before),
        ("runtime:cloud", 500 if model == "big" else 1000),
    ]
    team.clock.advance(59)
    assert waiting.poll().status == "admitted"


@pytest.mark.parametrize(("model", "resource"), [("big", "runtime:cloud"), ("small", "inference")])
def test_an_operator_sees_and_clears_the_hold_of_a_runtime(team, model, resource):
    team.report("report_inference_backpressure", team.call(model), "30")
    team.clock.advance(1)
    waiting = team.call(model)
    assert team.rows("select resource, kind from coordinator.holds") == [(resource, "backpressure")]
    assert (team.clear_hold(resource).cleared, waiting.admitted) == (1, True)


def test_a_call_that_can_fall_back_does_not_wait_out_a_hold(team):
    team.declare(fallbacks="small", parallel=1)
    running, waiting = team.call(), team.call()
    team.report("report_inference_backpressure", running, "30")
    team.clock.advance(1)
    running.release()
    assert waiting.poll().details["cause"] == "runtime_unavailable"
    refused(team.call, "CO062", "is held")
    assert team.call(patient=True).gate == "backpressure"
    assert team.describe_model("BIG").fallbacks == ["small"]


def test_a_call_that_can_fall_back_does_not_queue_for_a_rate_that_refusals_brought_down(team):
    team.declare({"initial_rate": 0.5}, fallbacks="small")
    team.report("report_inference_backpressure", team.call(), None)
    team.clock.advance(1)
    refused(team.call, "CO062", "is held")
    team.clock.advance(3)
    assert team.call().admitted  # to see whether the provider is back
    assert team.call(patient=True).gate == "rate"


def test_a_repeated_call_gets_its_lease_although_its_runtime_is_held_by_then(team):
    team.declare(fallbacks="small")
    arguments = {"hash": team.key, "model": "big", "call_id": uuid4()}
    first = team.acquire_inference(**arguments)
    team.report_inference_backpressure(first.id, first.token, "30")
    assert team.acquire_inference(**arguments).token == first.token


def test_a_providers_headers_set_the_adaptive_rate(team):
    ticket = team.call()
    for limits, rate in [
        ([{"left": 30, "reset": "6s"}, {"left": 20, "reset": "10s"}], 2),
        ([{"left": 600, "reset": "14h"}], 10),
        ([{"left": 0.5, "reset": "20s"}], 10),
    ]:
        team.report("report_inference_limits", ticket, limits)
        assert team.learned() == rate
    team.clock.advance(19)
    waiting = team.call()
    assert waiting.gate == "backpressure"
    team.clock.advance(1)
    assert waiting.poll().status == "admitted"


def test_no_agent_gets_a_providers_prompts_or_key(team, fleet):
    team.local.declare({"small": 1, "BIG:latest": 1})
    assert {team.call(name).host for name in ("big", "BIG:latest")} == {"runtime:cloud"}
    assert fleet.events("name_taken") == [("BIG:latest", "name_taken", None)]
    for runtime in ({"name": "Cloud", "kind": "process"}, {"name": "x", "kind": "remote"}):
        with pytest.raises(psycopg.Error, match="remote runtime"):
            team.local.sync(runtimes=[runtime | {"control": "full"}])
    refused(lambda: team.register_model_host("runtime:cloud", "x", "1"), "CO065", "remote")
    refused(lambda: team.sync_model_host("runtime:cloud", 0, state="stopped"), "CO065", "remote")
    refused(lambda: team.set_runtime("RT", URL, {"x": {}}), "22023", "the same key")
    refused(lambda: team.set_runtime("other", URL, {"Small": {}}), "22023", "is taken by model")
    assert [host.host for host in fleet.view("model_hosts")] == ["a"]


def test_apply_declares_a_runtime_once_and_names_what_is_wrong(team):
    runtime = {"rate": "5/s", "capacity": 2, "key_header": "api-key"}
    assert team.declare(runtime, runtime_model="big-2", aliases=["large"]) is not None
    assert team.declare(runtime, runtime_model="big-2", aliases=["large"]) is None
    ticket = team.call("large")
    assert ticket.row.details["placement"] == {
        "host": "runtime:cloud",
        "runtime": "cloud",
        "kind": "remote",
        "url": URL,
        "model": "big",
        "runtime_model": "big-2",
        "key_header": "api-key",
    }
    for runtime, model, cause in [
        ({"kind": "ollama"}, {}, 'kind must be "remote"'),
        ({"url": "https://user:sk-1@host/v1"}, {}, r"COORDINATOR_UPSTREAM_KEY_CLOUD"),
        ({"url": f"{URL}/chat/completions"}, {}, "the gateway adds each call's route"),
        ({}, {"input_price": "$2.50", "output_price": 1}, "not a plain number"),
        ({"memory": "1GB"}, {}, "memory is not a setting"),
        ({}, {"input_price": 1}, "needs both"),
        ({}, {"input_price": -1, "output_price": 1}, "input_price must be from 0"),
        ({}, {"input_price": "NaN", "output_price": 1}, "input_price must be from 0"),
        ({}, {"fallbacks": ["BIG"]}, "other models"),
        ({}, {"parallel": 0}, "parallel must be a whole number"),
    ]:
        with pytest.raises(psycopg.Error, match=cause):
            team.declare(runtime, **model)
    refused(lambda: team.drop_runtime("cloud"), "CO065", "running calls")
    ticket.release()
    team.drop_runtime("cloud")
    refused(team.call, "CO060", "unknown model")
