"""The gateway, between real HTTP clients and toy servers that a real agent starts."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psycopg
import pytest
from psycopg.rows import namedtuple_row

from coordinator import Coordinator
from coordinator.service.auth import hash_of
from tests.residency import toy_runtime
from tests.residency.agents import run_agent, toys
from tests.support import pooling
from tests.support.server import database
from tests.support.service import run_service
from tests.support.waiting import wait_until

CHAT, GENERATE = "/inference/v1/chat/completions", "/inference/api/generate"


class Rig:
    def __init__(self, service, co, sql, log):
        self.service, self.co, self.sql, self._log = service, co, sql, log
        self.secret = service.token("client", "acme")
        self.http = service.client(self.secret)

    def post(self, model="x", route=CHAT, headers=None, **fields):
        body = {"model": model, "prompt": "hi", **fields}
        return self.http.post(route, json=body, headers=headers)

    def received(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def record(self, id):
        """The history of a request, given its id or an answer."""
        id = id if isinstance(id, int) else int(id.headers["x-coordinator-request"])
        query = "select * from coordinator.history where id = %s"
        return wait_until(lambda: self.sql.execute(query, [id]).fetchone())

    def queued(self, count):
        wait_until(lambda: len(self.co.queue()) == count)
        return self.co.queue()

    @contextmanager
    def streaming(self, route=CHAT, **toy):
        """A call to x whose first event has arrived. Gives the answer and its further lines."""
        body = {"model": "x", "prompt": "hi", "stream": True, "toy": toy}
        with self.http.stream("POST", route, json=body) as answer:
            lines = answer.iter_lines()
            next(lines)
            yield answer, lines


@pytest.fixture(scope="module")
def shared_rig(server_dsn, template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    (log := folder / "calls").touch()
    logged = {"env": {"TOY_LOG": str(log)}}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        runtimes = {
            "toys": toys(x=logged | {"aliases": ["gpt"]}, huge={"memory": 101}, own={"memory": 1}),
            "dead": {"kind": "advisory", "url": nowhere, "models": {"gone": {"memory": 0}}},
            "cpp": {
                "kind": "llama-server",
                "program": "false",
                "models": {"gguf": {"file": str(log), "memory": 1}},
            },
        }
        with (
            database(server_dsn, template) as dsn,
            run_agent(dsn, folder, runtimes=runtimes),
            run_service(dsn) as service,
            Coordinator(dsn) as co,
            pooling.connect(dsn, autocommit=True, row_factory=namedtuple_row) as sql,
        ):
            yield Rig(service, co, sql, log)


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    wait_until(lambda: not shared_rig.co.leases() and not shared_rig.co.queue())
    assert {model["running"] for model in shared_rig.co.models()} == {0}


def test_bytes_pass_unchanged_and_usage_is_recorded(rig):
    for route, stream, expected in [
        (CHAT, "false", toy_runtime.WHOLE),
        (CHAT, "true", b"".join(toy_runtime.EVENTS)),
        (GENERATE, "true", b"".join(toy_runtime.LINES)),
    ]:
        body = (
            f'{{ "stream":{stream},\n"model" :"x", "t": 1.0e0, "prompt": "é\\u00e9", '
            '"stream_options": {"include_usage": true}}'
        )
        answer = rig.http.post(route, content=body)
        assert (answer.status_code, answer.content) == (200, expected)
        assert rig.received()[-1]["body"] == body
        call = rig.record(answer)
        assert (call.state, call.tenant) == ("completed", "acme")
        assert (call.input_tokens, call.output_tokens) == (12, 3)


def test_an_alias_and_a_keep_alive_are_respelled_for_the_runtime(rig):
    rig.post("gpt", GENERATE, keep_alive="300")
    sent = {"model": "x", "prompt": "hi", "keep_alive": "300"}
    assert json.loads(rig.received()[-1]["body"]) == sent
    rig.post("x", GENERATE, keep_alive=-1)
    assert next(m for m in rig.co.models() if m["model"] == "x")["expires_at"] is None


def test_no_credential_and_no_other_route_reaches_a_runtime(rig, monkeypatch):
    headers = dict.fromkeys(["cookie", "x-api-key", "proxy-authorization"], rig.secret)
    assert rig.post(route=f"{CHAT}?key={rig.secret}", headers=headers).status_code == 200
    assert rig.secret not in json.dumps(rig.received())
    monkeypatch.setenv("COORDINATOR_UPSTREAM_KEY_TOYS", "theirs")
    moved = rig.post(toy={"status": 307, "headers": {"location": "/api/pull"}})
    assert (moved.status_code, moved.headers.get("location")) == (307, None)

    before = rig.received()
    assert (before[-1]["path"], before[-1]["headers"]["authorization"]) == (
        "/v1/chat/completions",
        "Bearer theirs",
    )
    for route in ("api/pull", "api/delete", "api/create", "slots", "api/chat/%2e%2e/pull"):
        assert rig.post(route=f"/inference/{route}").status_code == 404
    for route in ("/v1/chat/completions", "/api/chat"):
        misplaced = rig.post(route=route)
        assert misplaced.status_code == 404 and "the base URL ends in" in misplaced.text
    assert rig.post(Model="huge").status_code == 400
    assert rig.received() == before


def test_errors_come_in_the_callers_format(rig):
    for model, status, code, words in [
        ("nope", 404, "model_not_found", "unknown model"),
        ("huge", 400, "model_too_large", "can never fit"),
        ("gone", 503, "runtime_unavailable", "does not answer"),
        (None, 400, "invalid_request", '"model"'),
        ("a\0b", 400, "invalid_request", "NUL"),
    ]:
        openai, ollama = rig.post(model), rig.post(model, GENERATE)
        assert (openai.status_code, ollama.status_code) == (status, status)
        assert openai.json()["error"]["code"] == code
        assert words in openai.json()["error"]["message"] and words in ollama.json()["error"]
    assert "no Ollama routes" in rig.post("gguf", GENERATE).json()["error"]
    assert rig.post("gguf").json()["error"]["code"] == "model_load_failed"
    assert "keep_alive must be" in rig.post("x", GENERATE, keep_alive="1d").json()["error"]
    assert "priority must be" in rig.post(headers={"x-priority": "high"}).text
    assert "not JSON" in rig.http.post(CHAT, content="[" * 100_000).text
    too_large = rig.http.post(CHAT, content=b" " * (32 * 2**20 + 1))
    assert too_large.status_code == 413
    assert too_large.json()["error"]["message"] == "the body is over the limit of 32 MiB"


def test_only_a_live_client_or_operator_token_may_call(rig):
    revoked = rig.service.token("client", "revoked")
    rig.sql.execute(
        "select coordinator.revoke_token(id) from coordinator.tokens where workspace = 'revoked'"
    )
    for secret in (None, "wrong", revoked, rig.service.token("runner")):
        http = rig.service.client(secret)
        for answer in (
            http.post(CHAT, json={"model": "x"}),
            http.post(CHAT, content="{"),
            http.get("/inference/v1/models"),
        ):
            assert (answer.status_code, answer.json()["error"]["code"]) == (401, "unauthorized")
    for settings, status in [({}, 200), ({"role": "admin-observer"}, 403)]:
        operator = rig.service.client(rig.service.token("operator", **settings))
        assert operator.post(CHAT, json={"model": "x"}).status_code == status


def test_models_are_listed(rig):
    listed = [model["id"] for model in rig.http.get("/inference/v1/models").json()["data"]]
    assert listed == ["gguf", "gone", "gpt", "huge", "own", "x"]
    assert [m["name"] for m in rig.http.get("/inference/api/tags").json()["models"]] == listed[1:]


def test_calls_at_the_same_time_keep_their_own_tokens(rig):
    names = ["acme", "globex", None] * 8
    secrets = {name: rig.service.token("client", name) if name else "wrong" for name in set(names)}
    clients = {name: rig.service.client(secret) for name, secret in secrets.items()}
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: clients[name].post(CHAT, json={"model": "x"}), names))
    assert [answer.status_code for answer in answers] == [200, 200, 401] * 8
    records = [rig.record(answer) for answer in answers if answer.is_success]
    assert [record.tenant for record in records] == ["acme", "globex"] * 8


def test_calls_to_models_can_share_a_turn(rig):
    asked = [(rig.secret, "5"), ("wrong", "5"), (rig.service.token("client", "globex"), "batch")]
    calls = [
        {
            "function": "acquire_inference",
            "arguments": {"hash": hash_of(secret), "model": "x", "priority": priority},
        }
        for secret, priority in asked
    ]
    with rig.sql.transaction(force_rollback=True):
        query = "select * from coordinator.exchange_tickets(%s) order by n"
        rows = rig.sql.execute(query, [json.dumps(calls)]).fetchall()
    assert [(row.n, row.details["tenant"]) for row in rows] == [(1, "acme"), (3, "globex")]


def test_priority_comes_from_the_header_up_to_the_ceiling(rig, tmp_path):
    def call(name, header, settings):
        http = rig.service.client(rig.service.token("client", name, **settings))
        headers = {"x-priority": header} if header else {}
        return http.post(CHAT, json={"model": "x", "user": name}, headers=headers)

    calls = [
        ("sixth", "-1", {}),
        ("fourth", None, {}),
        ("fifth", "interactive", {"max_priority": "batch"}),
        ("third", "99", {"max_priority": 5}),
        ("second", None, {"priority": 99}),
        ("first", "Interactive", {}),
    ]
    with ThreadPoolExecutor(len(calls)) as pool, rig.streaming(until=str(tmp_path / "go")):
        for count, each in enumerate(calls, 1):
            pool.submit(call, *each)
            rig.queued(count)
    order = [json.loads(seen["body"])["user"] for seen in rig.received()[-6:]]
    assert order == ["first", "second", "third", "fourth", "fifth", "sixth"]
    with pytest.raises(psycopg.Error, match="max_priority must be interactive, batch or"):
        rig.service.token("client", max_priority="low")
    capped = rig.service.client(rig.service.token("client", max_priority="batch"))
    asked = {"arguments": {"resource": "inference", "priority": 1000}}
    assert capped.post("/v1/sql/functions/acquire", json=asked).status_code == 403


def test_hanging_up_leaves_the_queue_or_frees_the_slot(rig, tmp_path):
    with rig.streaming(until=str(tmp_path / "never")) as (running, _):
        with socket.create_connection(("127.0.0.1", rig.http.base_url.port)) as caller:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {rig.secret}\r\n"
            caller.sendall(f'{head}Content-Length: 13\r\n\r\n{{"model":"x"}}'.encode())
            [waiting] = rig.queued(1)
        assert rig.record(waiting["id"]).state == "cancelled"
    assert (rig.record(running).state, rig.record(running).error) == (
        "cancelled",
        "the caller hung up",
    )


def test_an_operator_can_cancel_a_call(rig, tmp_path):
    with rig.streaming(GENERATE, until=str(tmp_path / "never")) as (answer, lines):
        rig.co.cancel(int(answer.headers["x-coordinator-request"]))
        assert list(lines) == ['{"error": "the call was cancelled"}']
    assert rig.record(answer).state == "cancelled"


def test_a_runtime_that_dies_mid_answer_fails_that_call_alone(rig, tmp_path):
    with ThreadPoolExecutor() as pool:
        with rig.streaming(until=str(tmp_path / "go"), die=True) as (answer, lines):
            waiting = [pool.submit(rig.post) for _ in range(3)]
            rig.queued(3)
            (tmp_path / "go").touch()
            [last] = filter(None, lines)
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "runtime_failed"
        assert [call.result().status_code for call in waiting] == [200] * 3
    assert rig.record(answer).state == "failed"
    [ended] = [e for e in rig.co.model_events(model="x") if e["reason"] == "runner_exit"]
    assert "out of memory" in ended["details"]["error"]

    cut_short = rig.post("x", GENERATE, stream=True, toy={"stop_short": True})
    assert "broke off" in json.loads(cut_short.text.splitlines()[-1])["error"]
    assert rig.record(cut_short).state == "failed"


def test_backpressure_holds_the_runtime_and_costs_nothing(rig):
    for status in (429, 503, 529):
        answer = rig.post(toy={"status": status, "headers": {"retry-after": "0.2"}})
        assert (answer.status_code, answer.headers["retry-after"]) == (status, "0.2")
        assert answer.content == toy_runtime.WHOLE
        refused = rig.record(answer)
        assert (refused.input_tokens, refused.output_tokens) == (0, 0)
        assert (rig.record(rig.post()).admitted_at - refused.admitted_at).total_seconds() >= 0.2


def test_a_model_can_have_its_own_queue_and_that_can_be_full(rig):
    rig.co.register_resource("inference:own", capacity=1, max_depth=0)
    with rig.co.acquire("inference:own"):
        full = rig.post("own")
    assert (full.status_code, full.json()["error"]["code"]) == (429, "queue_full")
    rig.co.register_resource("inference:own", max_depth=1, queue_timeout=0.05, state="paused")
    assert rig.post("own").json()["error"]["code"] == "queue_timeout"


def test_a_server_that_stops_answers_those_who_wait(rig):
    with rig.co.acquire("inference", model="x", timeout=30), ThreadPoolExecutor() as pool:
        with run_service(rig.co.dsn) as other:
            request = {"json": {"model": "x"}, "headers": rig.http.headers, "trust_env": False}
            waiting = pool.submit(httpx.post, other.url + CHAT, timeout=60, **request)
            rig.queued(1)
        assert waiting.result().json()["error"]["code"] == "stopping"
