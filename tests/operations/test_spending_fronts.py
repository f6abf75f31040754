"""Prices, remote runtimes and calls' costs from Python, the command line and HTTP."""

import csv
import json
from decimal import Decimal
from pathlib import Path

import pytest

from coordinator import AsyncCoordinator, Coordinator, NotAuthorized, PermissionDenied
from coordinator.model_names import model_key
from coordinator.service.auth import hash_of
from coordinator.service.dashboard import pages
from tests.remote.answers import ok
from tests.support.command import run_inline

EXAMPLE = Path(__file__).parents[2] / "examples/gateway.toml"
URL = "http://127.0.0.1:9/v1"


@pytest.fixture
def run(dsn):
    def run(*words, status=0):
        done = run_inline(words, status, {"COORDINATOR_DSN": dsn})
        return done.stdout + done.stderr

    return run


@pytest.fixture
def bot(run):
    """The secret of a token as the example has it."""
    run("apply", EXAMPLE)
    return run("token", "create", "--kind=client", "--name=bot", "--budget=bots").strip()


def call(kernel, secret, **usage):
    grant = kernel.acquire_inference(hash_of(secret), "cheap")
    kernel.release(grant.id, grant.token, usage=usage)
    return grant.id


def problems(kernel):
    query = "select code, subject from coordinator.diagnoses where code <> 'durability'"
    return sorted(map(tuple, kernel.rows(query)))


def test_the_example_is_shown_applied_and_listed(run, kernel):
    planned = run("apply", EXAMPLE, "--dry-run")
    assert '+ runtime cloud: url = "https://api.example.com/v1"' in planned
    assert "+ model large: input_price = 2.5" in planned
    assert run("models", "runtimes") == "no remote runtimes\n"
    run("apply", EXAMPLE)
    assert run("apply", EXAMPLE) == "Nothing to change.\n"
    listed = run("models")
    for shown in ("usd: 2.5 in, 10 out, 0.25 cached", "COORDINATOR_UPSTREAM_KEY_CLOUD", "qwen3:8b"):
        assert shown in listed
    assert "100000" not in listed and "0 B" not in listed
    assert "provider" in run("resource", "list")
    assert problems(kernel) == []


def test_a_price_and_fallbacks_change_apart(run):
    def change(*flags):
        row = json.loads(run("models", "set", "Library/M:latest", *flags, "--json"))
        return row and (row["input_price"], row["output_price"], row["fallbacks"])

    run("models", "set", "m", "--input-price=0", "--output-price=0.6")
    assert change("--fallback=a", "--fallback=b") == (0, 0.6, ["a", "b"])
    assert change("--output-price=2") == (0, 2, ["a", "b"])
    assert change("--no-price") == (None, None, ["a", "b"])
    assert change("--no-fallbacks") is None
    assert "both input_price and" in run("models", "set", "m", "--input-price=1", status=1)
    assert "give a price" in run("models", "set", "m", status=2)


def test_commands_about_memory_say_that_a_model_is_remote(run):
    run("models", "set-runtime", "cloud", "--url", URL, "--model", "m=theirs")
    for words in (["load"], ["unload"], ["pin"], ["unpin"], ["plan"], ["extend", "5m"]):
        said = run("models", words[0], "M", *words[1:], status=1)
        assert "served by the remote runtime cloud" in said
    assert "drop-runtime cloud" in run("models", "forget", "runtime:cloud", status=1)
    [runtime] = json.loads(run("models", "runtimes", "--json"))
    assert runtime["models"] == {"m": {"runtime_model": "theirs"}}
    run("models", "drop-runtime", "cloud")
    assert "unknown remote runtime" in run("models", "drop-runtime", "cloud", status=1)


def test_a_calls_cost_and_estimate_are_shown(run, bot, kernel):
    call(kernel, bot, input_tokens=1000, output_tokens=1000)
    guessed = call(kernel, bot, input_tokens=100, output_tokens=10, estimated=1)
    for words in (["history"], ["history", "--full"], ["why", guessed], ["models", "calls"]):
        assert "0.000021 usd (estimated)" in run(*words)
    assert "These cost 0.000771 usd (estimated)." in run("models", "calls", "--token=bot")
    assert "These cost 0.000021 usd" in run("models", "calls", "-n1")
    assert run("models", "calls", "--token=other") == "No call matches.\n"
    rows = [*csv.DictReader(run("models", "calls", "--csv").splitlines())]
    assert [(row["cost"], row["estimated"]) for row in rows] == [
        ("0.00075", "false"),
        ("0.000021", "true"),
    ]
    assert len(json.loads(run("models", "calls", "--token", rows[0]["token_id"], "--json"))) == 2


def test_calls_are_found_by_any_spelling_of_their_model(run, bot, kernel, service):
    id = call(kernel, bot)
    [[model]] = kernel.rows("select model from coordinator.model_calls")
    http = service.client(service.token("operator"))
    for spelled, ids in ((model, [id]), (f"library/{model.upper()}:latest", [id]), ("other", [])):
        listed = json.loads(run("models", "calls", "--model", spelled, "--json"))
        assert [row["id"] for row in listed] == ids
        assert [row["id"] for row in ok(http.get(f"/v1/model-calls?model={spelled}"))] == ids


def test_python_and_sql_spell_a_models_name_alike(sql):
    names = ["Registry.Ollama.ai/Library/A:LATEST", "library/library/a", "a:latest:latest", "É:8B"]
    keys = sql.execute("select array(select coordinator._model_key(unnest(%s::text[])))", [names])
    assert keys.fetchone()[0] == [*map(model_key, names)] == ["a", "library/a", "a:latest", "É:8b"]


def test_the_models_page_shows_calls_however_many_jobs_came_after(
    bot, kernel, service, monkeypatch
):
    monkeypatch.setattr(pages, "_TIMELINE_SCAN", 2)
    id = call(kernel, bot)
    for _ in range(4):
        grant = kernel.acquire("default")
        kernel.release(grant.id, grant.token)
    page = service.client(service.token("operator")).get("/dashboard/pages/models")
    assert page.text.count(f'jobs/{id}"') == 1


def test_why_says_whose_budget_it_is(run, dsn, kernel):
    kernel.set_budget("b", {"requests": 1})
    run("resource", "set", "gpu", "--capacity=9", "--budget=b")
    token = kernel.create_token("client", name="bot", settings={"budget": "b"})
    kernel.acquire("gpu")
    on_it, by_it = (
        kernel.acquire("gpu"),
        kernel.acquire("default", options={"by_token": str(token.id)}),
    )
    assert 'that is the budget of resource "gpu"' in run("why", on_it.id)
    assert 'that is the budget of token "bot"' in run("why", by_it.id)
    run("resource", "update", "gpu", "--reset=budget")
    assert "it is running" in run("why", on_it.id)


def test_doctor_finds_what_is_missing_also_as_a_reader(run, bot, kernel):
    kernel.set_model("large", fallbacks=["gone"])
    kernel.set_model("mistyped", 1, 1)
    kernel.drop_budget("bots")
    kernel.run("""select coordinator.set_budget('typo', '{"usd": 1, "output_token": 5}')""")
    kernel.run("select coordinator.register_resource('Inference')")
    [[id]] = kernel.rows("select id::text from coordinator.tokens")
    assert 'token "bot" carries the budget "bots"' in run("doctor", status=1)
    with kernel.conn.transaction():
        kernel.run("set local role coordinator_reader")
        assert problems(kernel) == [
            ("misspelled", "Inference"),
            ("misspelled", "typo"),
            ("no_budget", id),
            ("no_price", "large"),
            ("unserved_model", "large"),
            ("unserved_model", "mistyped"),
        ]


async def test_an_operator_does_it_all_over_http(service, kernel):
    secret = service.token("operator")
    async with AsyncCoordinator(service.url, token=secret) as co:
        await co.set_budget("b", {"eur": 1})
        await co.set_runtime("cloud", URL, {"m": {"aliases": ["cheap"]}}, key_header="api-key")
        await co.set_model("m", input_price=Decimal("0.1"), output_price=0.2, currency="eur")
        await co.register_resource("runtime:cloud", budget="b")
        call(kernel, secret, input_tokens=10**6, output_tokens=10**6)
        assert [row.cost async for row in co.model_calls(runtime="cloud")] == [Decimal("0.3")]
        assert [row.used for row in await co.budgets("b")] == [Decimal("0.3")]
        await co.drop_runtime("cloud")
        assert await co.runtimes() == []
        assert [row.served for row in await co.model_settings()] == [False]

    http = service.client(secret)
    ok(http.post("/v1/runtimes", json={"name": "far", "url": URL, "models": {"n": {}}}))
    ok(http.post("/v1/models", json={"name": "n", "input_price": 1, "output_price": 2.5}))
    ok(http.post("/v1/resources", json={"name": "runtime:far", "budget": "b"}))
    assert [row["output_price"] for row in ok(http.get("/v1/models"))] == [2.5]
    assert ok(http.get("/v1/resources?name=runtime:far"))[0]["budget"] == "b"
    [made] = ok(http.get("/v1/model-calls"))
    assert ok(http.get("/v1/model-calls", params={"token_id": made["token_id"]}))[0]["cost"] == 0.3
    ok(http.post("/v1/runtimes/drop", json={"name": "far"}))
    assert ok(http.get("/v1/runtimes")) == []


def test_nobody_else_decides_prices_or_where_prompts_go(service, dsn_as, bot, kernel):
    call(kernel, bot, input_tokens=1, output_tokens=1)
    others = [service.token(kind, "acme") for kind in ("client", "operator")]
    clients = [Coordinator(service.url, token=secret) for secret in others]
    observer = Coordinator(service.url, token=service.token("operator", role="admin-observer"))
    for co in (*clients, observer, Coordinator(dsn_as("worker"))):
        with co:
            for method, arguments in [
                (co.set_model, ["small"]),
                (co.set_runtime, ["cloud", URL, {"small": {}}]),
                (co.drop_runtime, ["cloud"]),
                (co.apply, [{}]),
            ]:
                with pytest.raises(PermissionDenied):
                    method(*arguments)
            if co in clients:
                assert [*co.model_calls(), *co.runtimes(), *co.model_settings()] == []
    for name in (
        "register_model_host",
        "sync_model_host",
        "acquire_inference",
        "report_inference_limits",
    ):
        assert (
            service.client(others[1]).post(f"/v1/sql/functions/{name}", json={}).status_code == 403
        )
    budgeted = service.token("operator", budget="bots")
    with (
        Coordinator(service.url, token=budgeted) as co,
        pytest.raises(NotAuthorized, match="budget"),
    ):
        co.set_model("small", input_price=0, output_price=0)


def test_a_client_cannot_pass_for_the_gateway(service, bot, kernel):
    http = service.client(bot)
    for option in ("control", "metered", "price", "least_cost", "fallback_for"):
        asked = {"resource": "runtime:cloud", "options": {"model": "small", option: True}}
        assert "unknown option" in http.post("/v1/tickets", json=asked).text
    grant = kernel.acquire_inference(hash_of(bot), "small", owner="gateway")
    freed = http.post(f"/v1/tickets/{grant.id}/release", json={"token": grant.token})
    assert ok(freed)["status"] == "lease_lost"

    plain = service.client(service.token("client"))
    own = ok(plain.post("/v1/tickets", json={"resource": "default", "options": {"model": "small"}}))
    ok(plain.post(f"/v1/tickets/{own['id']}/release", json={"token": own["token"]}))
    assert ok(plain.get("/v1/model-calls"))[0]["token_id"] is not None
