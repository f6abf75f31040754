"""The gateway's routes that ask for no output, with a toy Ollama and an agent played in SQL."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from psycopg.rows import namedtuple_row

from coordinator import BudgetExhausted
from coordinator.service.errors import ApiError
from coordinator.service.inference import apis, control
from tests.residency.fleet import Host, call
from tests.support import pooling
from tests.support.server import database
from tests.support.service import run_service
from tests.support.waiting import wait_until

ENTRY = {"name": "a:latest", "digest": "d" * 64, "size": 7, "details": {"family": "llama"}}
ANSWERS = {
    "/api/version": {"version": "0.24.0"},
    "/api/tags": {"models": [ENTRY, ENTRY | {"name": "a:latest-coordinator-abcdef"}]},
    "/api/ps": {"models": [ENTRY | {"size_vram": 5, "expires_at": "2319-01-01T00:00:00Z"}]},
    "/v1/messages/count_tokens": {"input_tokens": 11},
    "/api/show": {
        "parameters": 'num_ctx    2048\nstop    "x"',
        "model_info": {"general.architecture": "llama", "llama.context_length": 131072},
    },
}


class ToyOllama(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.asked.append((self.path, body and json.loads(body), dict(self.headers)))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(ANSWERS.get(self.path, {})).encode())

    do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


class Rig:
    def __init__(self, service, sql, toy):
        self.service, self.sql, self.toy = service, sql, toy
        self.secret = service.token("client", "acme")
        self.http = service.client(self.secret)
        self.host = Host(sql, "h", 100, {}, max_wait=0)
        url = f"http://127.0.0.1:{toy.server_port}"
        names = {"a": "a", "a:latest": "a:latest", "team/gpt:mini": "a"}
        details = {name: {"options": {"num_ctx": 8192, "stop": ["y", "z"]}} for name in names}
        models = [
            {"name": "a", "url": url, "memory": 60, "names": names, "details": details},
            {"name": "b", "url": url, "memory": 60},
        ]
        gguf = {"name": "gguf", "memory": 1, "details": {"gguf": {"context_length": 512}}}
        self.host.sync(
            runtimes=[
                {"name": "o", "kind": "ollama", "control": "keep-alive", "models": models},
                {"name": "cpp", "kind": "llama-server", "control": "full", "models": [gguf]},
            ]
        )
        call(sql, "set_runtime", name="far", url=f"{url}/v1", models={"hosted": {}})

    def get(self, route):
        return self.http.get(f"/inference{route}")

    def post(self, route, **fields):
        return self.http.post(f"/inference{route}", json=fields)

    def load(self, model):
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(self.post, "/api/chat", model=model, messages=[])
            wait_until(lambda: self.host.settle() == [model] and answer.done())
        return answer.result()


@pytest.fixture(scope="module")
def shared_rig(server_dsn, template):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), ToyOllama) as toy,
        database(server_dsn, template) as dsn,
        run_service(dsn) as service,
        pooling.connect(dsn, autocommit=True, row_factory=namedtuple_row) as sql,
    ):
        threading.Thread(target=toy.serve_forever, args=[0.01], daemon=True).start()
        yield Rig(service, sql, toy)
        toy.shutdown()


@pytest.fixture
def rig(shared_rig):
    shared_rig.toy.asked, shared_rig.toy.status = [], 200
    yield shared_rig
    for model in shared_rig.host.settle():
        call(shared_rig.sql, "unload_model", model=model)
    assert shared_rig.host.settle() == []


def test_ollamas_lists_have_what_ollama_knows_and_do_without_it(rig):
    rig.load("a")
    tags = {each["model"]: each for each in rig.get("/api/tags").json()["models"]}
    assert [*tags] == ["a:latest", "b", "team/gpt:mini"]
    assert tags["team/gpt:mini"]["details"] == tags["a:latest"]["details"] == {"family": "llama"}
    loaded, alias = rig.get("/api/ps").json()["models"]
    assert (loaded["name"], alias["name"], loaded["size_vram"]) == ("a:latest", "team/gpt:mini", 5)
    assert loaded["expires_at"] < "2200", "the database's time, not Ollama's"
    assert rig.get("/api/version").json() == {"version": "0.24.0"}
    assert rig.http.head("/inference/").status_code == 200

    rig.toy.status = 500
    without = rig.get("/api/tags").json()["models"]
    assert [(each["name"], len(each["digest"])) for each in without] == [(n, 64) for n in tags]
    assert rig.post("/api/show", model="a").status_code == 503


def test_a_model_is_found_by_any_spelling(rig):
    listed = [each["id"] for each in rig.get("/v1/models").json()["data"]]
    assert listed == ["a", "b", "gguf", "hosted", "team/gpt:mini"]
    for name in (*listed, "Library/A:latest"):
        for written in (name, name.replace("/", "%2F")):
            assert rig.get(f"/v1/models/{written}").json()["id"] == name
    assert rig.get("/v1/models/nope").json()["error"]["code"] == "model_not_found"
    assert rig.get("/v1/models/a%00").status_code == 400
    assert rig.toy.asked == []


def test_show_has_the_hosts_options_and_loads_nothing(rig, monkeypatch):
    monkeypatch.setenv("COORDINATOR_UPSTREAM_KEY_O", "theirs")
    shown = rig.post("/api/show", Name="team/gpt:mini").json()
    assert shown["parameters"].split() == ["num_ctx", "8192", "stop", '"y"', "stop", '"z"']
    assert shown["model_info"]["llama.context_length"] == 8192
    assert rig.post("/api/show", model="b").json() == ANSWERS["/api/show"]
    assert 512 in rig.post("/api/show", model="gguf").json()["model_info"].values()
    assert rig.post("/api/show", model="hosted").status_code == 200
    assert [body["model"] for _, body, _ in rig.toy.asked] == ["a", "b"]
    assert rig.toy.asked[0][2]["authorization"] == "Bearer theirs"
    assert rig.host.sync() == {}

    monkeypatch.setitem(ANSWERS, "/api/show", {})
    assert rig.post("/api/show", model="a").json()["model_info"] == {}
    assert "unknown model" in rig.post("/api/show", model="nope").json()["error"]
    for body in ("", "[]", '{"model": 1}', "[" * 10_000):
        assert rig.http.post("/inference/api/show", content=body).status_code == 400
    for route in ("/", "/api/version", "/v1/models/a"):
        assert rig.service.client("wrong").get(f"/inference{route}").status_code == 401


def test_tokens_are_counted_by_the_runtime_or_not_at_all(rig, monkeypatch):
    monkeypatch.setenv("COORDINATOR_UPSTREAM_KEY_FAR", "theirs")
    route = "/v1/messages/count_tokens"
    assert rig.post(route, model="Hosted", messages=[]).json() == {"input_tokens": 11}
    for model, words in {"a": "runtime cannot", "gguf": "not loaded", "nope": "unknown"}.items():
        answer = rig.post(route, model=model, messages=[])
        assert answer.status_code == 404 and words in answer.json()["error"]["message"]
    observer = rig.service.client(rig.service.token("operator", role="admin-observer"))
    assert observer.post(f"/inference{route}", json={"model": "hosted"}).status_code == 403
    [(_, body, headers)] = rig.toy.asked
    assert (body["model"], headers["x-api-key"]) == ("hosted", "theirs")
    assert rig.secret not in str(headers) and rig.host.sync() == {}
    rig.toy.status = 401
    assert rig.post(route, model="hosted").status_code == 502


def test_an_unload_moves_only_its_own_model_and_only_if_that_is_idle(rig):
    def unload(model, http=rig.http):
        return http.post("/inference/api/generate", json={"model": model, "Keep_Alive": "0s"})

    assert rig.load("a").json()["done_reason"] == "load"
    assert unload("b").json()["done_reason"] == "unload"
    assert unload("hosted").status_code == 200
    observer = rig.service.token("operator", role="admin-observer")
    suspended = rig.service.token("client", "late")
    call(rig.sql, "set_workspace", name="late", state="suspended")
    for secret in (observer, suspended):
        assert unload("a", rig.service.client(secret)).status_code == 403
    assert (unload("nope").status_code, rig.host.settle()) == (404, ["a"])

    call(rig.sql, "pin_model", model="a")
    assert (unload("a").status_code, rig.host.sync()) == (200, {"a": "ready"})
    [lease] = call(rig.sql, "acquire", resource="inference", options={"model": "a"})
    call(rig.sql, "pin_model", model="a", pinned=False)
    assert (unload("A:latest").status_code, rig.host.sync()) == (200, {"a": "ready"})
    call(rig.sql, "release", id=lease.id, token=lease.token)
    assert rig.host.settle() == []
    assert rig.toy.asked == []


def test_what_counts_as_a_load_or_an_unload():
    for zero in (0, 0.0, -0.0, "0", "-0", "0s", "0m", "0.0h", "0h0m0s", "+0ms", "0µs"):
        assert control.verb_of("/api/chat", {"keep_alive": zero}) == "unload"
    for other in (None, -1, 10, "10s", "0h5m", "0.5s", "", "s", False):
        assert control.verb_of("/api/generate", {"prompt": "", "keep_alive": other}) == "load"
    for route, work in {
        "/api/generate": {"prompt": " "},
        "/api/chat": {"messages": [{}]},
        "/api/embed": {"input": [""]},
        "/api/embeddings": {"prompt": "a"},
        "/v1/chat/completions": {},
    }.items():
        assert control.verb_of(route, work | {"keep_alive": 0}) is None


def test_errors_tell_clients_when_not_to_try_again():
    over = apis.error_response("anthropic", apis.api_error_for(BudgetExhausted("spent")))
    assert (over.status_code, over.headers["x-should-retry"]) == (402, "false")
    assert json.loads(over.body)["error"] == {"type": "billing_error", "message": "spent"}
    broken = ApiError(502, "runtime_failed", "it broke off")
    assert "x-should-retry" not in apis.error_response("openai", broken).headers
    for route in ("/v1/messages", "/v1/responses"):
        name, data = apis.error_event(route, broken).decode().split("\ndata: ")
        event = json.loads(data)
        assert (name, event["type"]) == ("event: error", "error")
        assert event["error"]["message"] == "it broke off"
