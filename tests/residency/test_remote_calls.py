"""Calls through the gateway to providers: their counts, keys, limits and fallbacks."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from coordinator.service.app import create_app
from coordinator.service.inference import attempt
from coordinator.service.server import Server
from tests.residency.agents import run_agent
from tests.residency.provider import (
    CHAT,
    DONE,
    HI,
    USAGE,
    delta,
    run_gateway,
    sse,
    stream,
    typed,
    until,
    whole,
)
from tests.support.server import database
from tests.support.waiting import wait_until

KEY = "sk-provider-0123456789"
END = delta(finish="stop"), sse({"choices": [], "usage": USAGE}), DONE
NEVER = threading.Event()


@pytest.fixture(scope="module")
def shared_gateway(server_dsn, template):
    with database(server_dsn, template) as dsn, run_gateway(dsn) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    yield shared_gateway
    wait_until(lambda: not shared_gateway.co.leases() and not shared_gateway.co.queue())


@pytest.fixture
def nowhere():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


@contextmanager
def calling(gateway, model, port=None, **fields):
    """A call that has reached the provider. Its caller hangs up after the block."""
    body = json.dumps({"model": model, "messages": HI, **fields})
    head = f"POST /inference{CHAT} HTTP/1.1\r\nHost: x\r\nX-Api-Key: {gateway.secret}\r\n"
    with socket.create_connection(("127.0.0.1", port or gateway.http.base_url.port)) as caller:
        caller.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: gateway.received(model))
        yield caller


def test_a_stream_is_metered_unasked(gateway):
    model = gateway.remote(stream(delta("a"), *END), input_price=10**6, output_price=10**7)
    answer = gateway.post(model, stream=True, stream_options={"include_usage": False})
    assert answer.content == delta("a") + END[0] + DONE
    assert answer.headers["x-coordinator-model"] == model
    assert gateway.outcome(model) == ("completed", 12, 3, False)
    assert gateway.records(model)[0].cost == 42


def test_a_runtime_that_refuses_stream_options_gets_the_call_as_written(gateway):
    async def strict(request):
        known = "stream_options" not in await request.json()
        return await (stream(*[delta("a")] * 4, DONE) if known else whole(422))(request)

    model = gateway.remote(strict)
    assert gateway.post(model, stream=True).status_code == 200
    assert gateway.received(model)[1].body == {"model": model, "messages": HI, "stream": True}
    state, _, output_tokens, estimated = gateway.outcome(model)
    assert (state, output_tokens, estimated) == ("completed", 4, True)


def test_a_large_body_arrives_whole(gateway):
    model, prompt = gateway.remote(stream(*END)), "é" * 2**20
    assert gateway.post(model, stream=True, prompt=prompt).status_code == 200
    assert gateway.received(model)[0].body["prompt"] == prompt


def test_a_stream_whose_caller_hangs_up_is_stopped_and_estimated(gateway):
    model = gateway.remote(stream(delta(" word") * 7, NEVER))
    with gateway.streaming(model):
        pass
    assert gateway.outcome(model) == ("cancelled", 20, 7, True)
    wait_until(lambda: model in gateway.provider.hung_up)


def test_counts_that_are_all_but_there_are_waited_for(gateway, monkeypatch):
    monkeypatch.setattr(attempt, "_READ_ON", 0.01)
    monkeypatch.setattr(attempt, "_READ_ON_FOR_COUNTS", 30)
    left = threading.Event()
    model = gateway.remote(stream(delta("a") + END[0], left, 0.2, *END[1:]))
    with gateway.streaming(model):
        pass
    left.set()
    assert gateway.outcome(model)[1:] == (12, 3, False)


def test_a_provider_is_heard_out_if_its_answer_is_not_streamed(gateway, monkeypatch):
    monkeypatch.setattr(attempt, "_READ_ON", 0.01)
    left = threading.Event()

    async def slow(request):
        await until(left)
        await asyncio.sleep(0.2)
        return await whole()(request)

    with calling(gateway, model := gateway.remote(slow)):
        pass
    left.set()
    assert gateway.outcome(model)[1:] == (12, 3, False)


@pytest.mark.slow
def test_a_local_answer_that_is_not_streamed_is_stopped(gateway, tmp_path):
    gateway.provider.scripts["near"] = lambda request: until(NEVER)
    runtime = {"kind": "advisory", "url": gateway.provider.url, "models": {"near": {"memory": 1}}}
    with run_agent(gateway.co.dsn, tmp_path, runtimes={"local": runtime}):
        wait_until(lambda: "near" in [model["model"] for model in gateway.co.models()])
        with calling(gateway, "near", max_tokens=5):
            pass
        assert gateway.outcome("near") == ("cancelled", 20, 5, True)
    wait_until(lambda: "near" in gateway.provider.hung_up)


def test_a_cancelled_call_records_what_passed_and_does_not_fall_back(gateway):
    spare = gateway.remote(whole())
    model = gateway.remote(stream(delta(" word") * 7, NEVER), fallbacks=[spare])
    with gateway.streaming(model) as (answer, lines):
        gateway.co.cancel(int(answer.headers["x-coordinator-request"]))
        assert "the call was cancelled" in "".join(lines)
    assert gateway.outcome(model) == ("cancelled", 20, 7, True)
    assert not gateway.received(spare)


def test_a_server_that_stops_records_what_passed(gateway):
    model = gateway.remote(stream(delta(" word") * 7, NEVER))
    server = Server(create_app(gateway.co.dsn), "127.0.0.1", 0)
    server.config.timeout_graceful_shutdown = 0.05
    thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    thread.start()
    with calling(gateway, model, int(server.url.rpartition(":")[2]), stream=True) as caller:
        caller.recv(1)
        server.should_exit = True
        thread.join()
    assert gateway.outcome(model) == ("interrupted", 20, 7, True)


@pytest.mark.parametrize(
    ("route", "events", "outcome"),
    [
        (
            "/v1/responses",
            typed("response.output_text.delta", delta="a")
            + typed("response.failed", response={"error": {"message": "no"}, "usage": USAGE}),
            ("failed", 12, 3, False),
        ),
        (
            "/v1/messages",
            typed("message_start", message={"usage": {"input_tokens": 12, "output_tokens": 1}})
            + typed("content_block_delta", delta={"text": "a"}) * 2
            + typed("error", error={"type": "api_error"}),
            ("failed", 12, 2, True),
        ),
        (
            "/v1/messages",
            typed("message_delta", usage={"input_tokens": 12, "output_tokens": 3})
            + typed("message_stop"),
            ("completed", 12, 3, False),
        ),
    ],
    ids=["response.failed", "error", "message_stop"],
)
def test_a_streams_own_end_passes_unchanged(gateway, route, events, outcome):
    model = gateway.remote(stream(events))
    assert gateway.post(model, route, stream=True).content == events
    assert gateway.outcome(model) == outcome
    assert not gateway.is_held(model)


def test_the_key_goes_where_the_provider_wants_it(gateway, monkeypatch):
    account = {"openai-organization": "org", "x-team": "us", "request-id": "7"}
    passed = {"anthropic-version": "2023-06-01", "anthropic-beta": "a,b"}
    for route, key_header, expected in [
        (CHAT, None, {"authorization": f"Bearer {KEY}"}),
        ("/v1/messages", None, {"authorization": f"Bearer {KEY}", "x-api-key": KEY}),
        ("/v1/messages", "Api-Key", {"api-key": KEY}),
    ]:
        model = gateway.remote(whole(headers=account), key_header=key_header)
        monkeypatch.setenv(f"COORDINATOR_UPSTREAM_KEY_{model.upper()}", f"{KEY}\n")
        answer = gateway.service.client().post(
            f"/inference{route}",
            json={"model": model},
            headers={"x-api-key": gateway.secret, **passed},
        )
        assert [name for name in account if name in answer.headers] == ["request-id"]
        [got] = gateway.received(model)
        assert got.path == route and gateway.secret not in str(got.headers)
        assert {k.lower(): value for k, value in got.headers.items() if KEY in value} == expected
        assert {name: got.headers[name] for name in passed} == passed


@pytest.mark.parametrize(
    ("status", "said", "passed"),
    [
        *((401, KEY, 502), (403, KEY, 502), (400, f"Invalid API key {KEY[:9]}", 502)),
        *((400, KEY, 400), (403, "flagged by moderation", 403)),
    ],
)
def test_a_refused_key_is_neither_shown_nor_the_callers_fault(
    gateway, monkeypatch, status, said, passed
):
    model = gateway.remote(whole(status, error=said))
    monkeypatch.setenv(variable := f"COORDINATOR_UPSTREAM_KEY_{model.upper()}", KEY)
    answer = gateway.post(model)
    assert answer.status_code == passed and KEY[:6] not in answer.text
    assert gateway.outcome(model) == ("failed", 0, 0, False)
    if passed == 502:
        assert answer.headers["x-should-retry"] == "false"
        assert "gateway's key" in answer.text and variable in answer.text


def test_an_error_that_comes_with_200_costs_nothing_and_falls_back(gateway):
    other = gateway.remote(whole())
    model = gateway.remote(whole(200, error={"message": "down", "code": 502}), fallbacks=[other])
    assert gateway.post(model).headers["x-coordinator-model"] == other
    assert gateway.outcome(model) == ("failed", 0, 0, False)


def test_a_paused_provider_is_sent_no_prompt_to_count(gateway):
    model = gateway.remote(whole(input_tokens=3))
    gateway.co.pause(f"runtime:{model}")
    assert gateway.post(model, "/v1/messages/count_tokens").status_code == 404
    assert gateway.received(model) == []


def test_rate_limit_headers_set_the_pace_of_that_runtime(gateway):
    def after(remaining):
        values = {"limit": "100", "remaining": remaining, "reset": "20s"}
        model = gateway.remote(
            whole(200, {f"x-ratelimit-{k}-requests": v for k, v in values.items()})
        )
        assert gateway.post(model).status_code == 200
        gateway.records(model)
        [rate] = [each for each in gateway.co.rates() if each["resource"] == f"runtime:{model}"]
        return round(rate["amount"]), gateway.is_held(model)

    assert [after("0"), after("40"), after("50")] == [(1000, True), (2, False), (1000, False)]


@pytest.mark.parametrize(
    "script",
    [
        *(whole(status) for status in (401, 429, 500, 529)),
        stream(b'data: {"choi'),
        stream(typed("error", error={"type": "overloaded_error"})),
        None,
    ],
    ids=["401", "429", "500", "529", "breaks off", "error event", "unreachable"],
)
def test_fallbacks_are_tried_in_order_and_not_in_turn(gateway, nowhere, script):
    unasked, last = gateway.remote(whole()), gateway.remote(whole())
    second = gateway.remote(whole(502), fallbacks=[unasked])
    lacks_route = gateway.remote(whole(404))
    fallbacks = [second, "absent", lacks_route, last, unasked]
    model = gateway.remote(script, None if script else nowhere, fallbacks=fallbacks)
    answer = gateway.post(model)
    assert (answer.json(), answer.headers["x-coordinator-model"]) == ({"usage": USAGE}, last)
    records = [gateway.records(name)[0] for name in (model, second, last)]
    assert [(each.state, each.fallback_for, each.output_tokens) for each in records] == [
        ("failed", None, 0),
        ("failed", model, 0),
        ("completed", model, 3),
    ]
    assert not gateway.received(unasked)


def test_there_is_no_fallback_after_a_callers_error_or_the_first_byte(gateway):
    spare = gateway.remote(whole())
    assert gateway.post(gateway.remote(whole(400), fallbacks=[spare])).status_code == 400
    broken = gateway.post(gateway.remote(stream(delta("a")), fallbacks=[spare]), stream=True)
    assert broken.content.startswith(delta("a")) and "runtime_failed" in broken.text
    assert not gateway.received(spare)


def test_if_all_fail_the_first_real_error_is_told(gateway):
    spare = gateway.remote(whole(500, error="spare"))
    model = gateway.remote(whole(429, {"retry-after": "60"}, error="own"), fallbacks=[spare])
    for expected, name in [((429, "own"), model), ((500, "spare"), spare)]:  # then it is held
        answer = gateway.post(model)
        assert (answer.status_code, answer.json()["error"]) == expected
        assert answer.headers["x-coordinator-model"] == name
        assert int(answer.headers["x-coordinator-request"]) == gateway.records(name)[-1].id


@pytest.mark.parametrize("spare", ["held", "down"])
def test_a_held_model_is_waited_for_if_its_fallbacks_take_no_calls(gateway, nowhere, spare):
    refusal = whole(429, {"retry-after": "60"})
    model = gateway.remote(refusal)
    assert gateway.post(model).status_code == 429
    other = gateway.remote(refusal, nowhere if spare == "down" else None)
    if spare == "held":
        assert gateway.post(other).status_code == 429
    gateway.set_model(model, fallbacks=[other])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.post, model)
        [ticket] = wait_until(gateway.co.queue)
        gateway.co.cancel(ticket["id"])
    assert (ticket["resource"], waiting.result().status_code) == (f"runtime:{model}", 409)


def test_a_held_fallback_is_waited_for_if_the_model_is_down(gateway, nowhere):
    spare = gateway.remote(whole(429, {"retry-after": "60"}))
    assert gateway.post(spare).status_code == 429
    model = gateway.remote(None, nowhere, fallbacks=[spare])
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.post, model)
        [ticket] = wait_until(gateway.co.queue)
        gateway.co.cancel(ticket["id"])
    assert (ticket["resource"], waiting.result().status_code) == (f"runtime:{spare}", 409)


def test_a_model_whose_budget_has_no_room_falls_back(gateway):
    spare = gateway.remote(whole())
    dear = gateway.remote(whole(), input_price=10**6, output_price=10**6)
    gateway.co.set_budget("little", {"usd": 30})
    gateway.apply(resources={f"inference:{dear}": {"unlimited": True, "budget": "little"}})
    assert gateway.post(dear, max_tokens=50).status_code == 402
    gateway.set_model(dear, input_price=10**6, output_price=10**6, fallbacks=[spare])
    gateway.set_model("any", fallbacks=[dear, spare])
    for name, tokens, answered in [(dear, 50, spare), ("any", 50, spare), ("any", 3, dear)]:
        assert gateway.post(name, max_tokens=tokens).headers["x-coordinator-model"] == answered


def test_a_model_whose_queue_is_full_or_too_slow_falls_back(gateway):
    spare = gateway.remote(whole())
    queue = f"inference:{(model := gateway.remote(whole(), fallbacks=[spare]))}"
    gateway.co.register_resource(queue, capacity=1, max_depth=0)
    with gateway.co.acquire(queue):
        assert gateway.post(model).headers["x-coordinator-model"] == spare
        gateway.co.register_resource(queue, max_depth=1, queue_timeout=0.05)
        assert gateway.post(model).headers["x-coordinator-model"] == spare
