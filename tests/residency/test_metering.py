"""What the gateway reads in calls and answers, and how it estimates the rest."""

import json
from types import SimpleNamespace

import pytest

from coordinator.errors import InvalidArgument
from coordinator.records import Placement
from coordinator.service.inference import meter as metering
from coordinator.service.inference import rate_limits
from coordinator.service.inference.calibration import Calibration
from coordinator.service.inference.meter import Meter
from coordinator.service.inference.model_call import ModelCall
from coordinator.service.inference.scanner import scanner_for
from coordinator.service.inference.upstream import Upstream
from tests.residency import toy_runtime
from tests.residency.provider import CHAT, DONE, HI, USAGE, delta, sse, typed

SSE, LINES, JSON = "text/event-stream", "application/x-ndjson", "application/json"
COUNTS = {"input_tokens": 12, "output_tokens": 3}
DECOY = {"usage": {"input_tokens": 1, "output_tokens": 1}, "eval_count": 1, "done": True}
ASKED = {"stream_options": {"include_usage": True}}


def call(route=CHAT, **fields):
    return ModelCall.read(route, json.dumps({"model": "x", **fields}).encode())


def scan(content_type, answer, size=None, hide_usage=False, kind="remote", end=True):
    scanner = scanner_for(content_type, hide_usage=hide_usage, kind=kind)
    size = size or len(answer)
    passed = b"".join(scanner.feed(answer[at : at + size]) for at in range(0, len(answer), size))
    return scanner, passed + (scanner.end() if end else b"")


def usage(answer, content_type=SSE, calibration=None, caller="a", kind="remote", **fields):
    meter = Meter(calibration or Calibration(), call(**{"messages": HI} | fields), "x", caller)
    meter.start()
    return meter.usage(scan(content_type, answer, kind=kind)[0], kind, stopped=True)


def line(**fields):
    return json.dumps(fields).encode() + b"\n"


def placed(kind="remote", **details):
    return Placement({"kind": kind, "runtime": "r", "runtime_model": "x", **details})


def forwarded(call, placement):
    return json.loads(call.body_with(call.changes_for(placement)))


ANTHROPIC = {"input_tokens": 2, "cache_read_input_tokens": 6, "cache_creation_input_tokens": 4}
RESPONSE = {"usage": COUNTS | {"input_tokens_details": {"cached_tokens": 5}}, "metadata": DECOY}
TIMINGS = {"prompt_n": 7, "cache_n": 5, "predicted_n": 3}
DETAILS = {"completion_tokens_details": {"output_tokens": 1}, "prompt_tokens_details": None}
ANSWERS = {
    "chat": (SSE, b"".join(toy_runtime.EVENTS), COUNTS),
    "details": (JSON, line(usage=USAGE | DETAILS), COUNTS),
    "zeros first": (
        SSE,
        delta("a", usage=dict.fromkeys(USAGE, 0)) + delta(finish="stop", usage=USAGE),
        COUNTS,
    ),
    "reasoning only in the total": (
        JSON,
        line(usage=USAGE | {"total_tokens": 20}),
        COUNTS | {"output_tokens": 8},
    ),
    "rerank": (JSON, line(results=[], usage={"total_tokens": 12}), {"input_tokens": 12}),
    "llama-server": (
        SSE,
        delta("a") + delta(finish="stop", timings=TIMINGS) + DONE,
        COUNTS | {"cached_input_tokens": 5},
    ),
    "llama-server's choices": (
        SSE,
        (delta("a", "stop") + sse({"choices": [], "usage": USAGE, "timings": {}})) * 2,
        {"input_tokens": 24, "output_tokens": 6},
    ),
    "ollama": (
        LINES,
        line(done=True, prompt_eval_count=12, eval_count=3, message={"arguments": DECOY}).strip(),
        COUNTS,
    ),
    "responses": (
        SSE,
        typed("response.created", response={"usage": None, "tools": [DECOY]})
        + typed("response.completed", response=RESPONSE),
        COUNTS | {"cached_input_tokens": 5},
    ),
    "messages": (
        SSE,
        typed("message_start", message={"usage": ANTHROPIC | {"output_tokens": 1}})
        + typed("content_block_start", content_block={"input": DECOY})
        + typed("message_delta", usage={"input_tokens": 0, "output_tokens": 3})
        + typed("message_stop"),
        COUNTS | {"cached_input_tokens": 6, "cache_write_tokens": 4},
    ),
}


@pytest.mark.parametrize(("content_type", "answer", "counts"), ANSWERS.values(), ids=ANSWERS)
def test_counts_come_from_usage_fields_wherever_chunks_end(content_type, answer, counts):
    for whole in (answer, answer.replace(b"\n", b"\r\n")):
        for size in (1, 2, 3, 7, 64, None):
            scanner, passed = scan(content_type, whole, size)
            assert (passed, scanner.tally.counts(), scanner.complete) == (whole, counts, True)


def test_a_large_document_is_read_at_its_ends():
    filler = {"data": [[0.5] * 1000] * 100}
    for answer in (line(**filler, usage=USAGE, id="a"), line(usage=USAGE, **filler, more=DECOY)):
        assert scan(JSON, answer, 10_000)[0].tally.counts() == COUNTS


def test_only_a_protocols_own_last_event_ends_a_stream():
    for content_type, answer in [
        (LINES, line(message={"tool_calls": [{"arguments": DECOY | {"error": "x"}}]}, done=False)),
        (SSE, typed("response.created", response={"metadata": {"type": "response.completed"}})),
        (SSE, delta("data: [DONE]", metadata={"finish_reason": "stop"})),
    ]:
        scanner, _ = scan(content_type, answer)
        assert (scanner.ended, scanner.complete, scanner.error) == (False, False, None)
        assert scanner.tally.counts() == {}


def test_usage_is_kept_from_a_caller_who_did_not_ask():
    first = sse({"choices": [], "prompt_filter_results": []}) + delta("a", usage=None)
    for counts in (
        b'data:{"usage" : %s , "choices" : [ ]}\r\n\r\n' % json.dumps(USAGE).encode(),
        b'id: 1\ndata: {"usage":\ndata: %s}\n\n' % json.dumps(USAGE).encode(),
    ):
        scanner, passed = scan(SSE, first + counts + DONE, 5, hide_usage=True)
        assert (passed, scanner.tally.counts()) == (first + DONE, COUNTS)
    _, passed = scan(SSE, delta("é", "stop", usage=USAGE), hide_usage=True)
    assert json.loads(passed[5:]) == json.loads(delta("é", "stop")[5:])


@pytest.mark.parametrize(
    ("fields", "hidden"),
    [
        ({"stream": True}, True),
        ({"stream": 1, "stream_options": None}, True),
        ({"Stream": True, "Stream_Options": {"Include_Usage": False}}, True),
        ({"stream": False, "ſtream": True, "stream_options": "no"}, True),
        ({"stream": True, "stream_options": {"include_usage": False}}, True),
        ({"stream": True, "stream_options": {"include_usage": True, "INCLUDE_USAGE": 0}}, False),
        ({"stream": True, **ASKED}, False),
    ],
)
def test_a_stream_is_always_asked_for_usage(fields, hidden):
    assert forwarded(call(**fields), placed()) == {"model": "x", "stream": True, **ASKED}
    assert call(**fields).hides_usage == hidden


def test_ollama_gets_what_the_gateway_has_read():
    ollama = placed("ollama", options={"num_ctx": 9, "top_k": 1}, v1_model="x-9")
    asked = call("/api/chat", keep_alive="5m", Keep_Alive=0, Options={"num_ctx": None, "top_k": 2})
    assert asked.keep_alive == 0
    options = {"num_ctx": 9, "top_k": 2}
    assert forwarded(asked, ollama) == {"model": "x", "keep_alive": -1, "options": options}
    bounds = {"max_completion_tokens": 5, "max_tokens": 5}
    assert forwarded(call(max_completion_tokens=5), ollama) == {"model": "x-9", **bounds}
    with pytest.raises(InvalidArgument, match=r"background.* cannot be metered"):
        call("/v1/responses", Background=True)


@pytest.mark.parametrize(
    ("route", "fields", "tokens"),
    [
        (CHAT, {"max_tokens": 7, "n": 3}, 21),
        (CHAT, {"max_tokens": 1, "Max_Tokens": 7.0, "n": "3"}, 7),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 7}, 7),
        (CHAT, {"max_tokens": 1, "n_predict": 7}, 7),
        (CHAT, {"max_tokens": 10**6, "n": 10**6}, 10**9),
        (CHAT, {"max_tokens": 1, "n_predict": -1}, None),
        (CHAT, {"n_predict": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}, None),
        *((CHAT, {"max_tokens": odd}, None) for odd in (-1, 0, 10**30, "7", True, [7], None)),
        ("/v1/completions", {"max_tokens": 7, "best_of": 2, "prompt": ["a", "b"]}, 28),
        ("/v1/completions", {"max_tokens": 7, "prompt": [1, 2, 3]}, 7),
        ("/v1/responses", {"max_output_tokens": 7}, 7),
        ("/v1/responses", {"max_tokens": 7}, None),
        ("/v1/messages", {"max_tokens": 7}, 7),
        ("/api/chat", {"Options": {"num_predict": 7}}, 7),
        ("/api/generate", {"max_tokens": 7, "options": "none"}, None),
        ("/v1/embeddings", {"max_tokens": 7}, 0),
    ],
)
def test_only_a_bound_that_the_runtime_keeps_is_one(route, fields, tokens):
    options = Meter(Calibration(), call(route, **fields), "x", "a").admission_options()
    expected = (1024, True) if tokens is None else (tokens, None)
    assert (options["max_output_tokens"], options["open_ended"]) == expected


def test_a_body_that_would_take_long_to_parse_is_refused():
    with pytest.raises(InvalidArgument, match="over 1,000,000"):
        ModelCall.read(CHAT, b'{"model": "x", "messages": [%s[]]}' % (b"[]," * 10**6))


def test_a_provider_that_is_stopped_while_it_reasons_unseen_is_estimated_by_time(monkeypatch):
    clock = iter([0.0, 12.0])
    monkeypatch.setattr(metering, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert usage(typed("response.created", response={}), stream=True)["output_tokens"] == 300


def test_long_events_are_estimated_by_what_a_byte_has_come_to():
    def events(count):
        return sse({"choices": [{"index": 0, "delta": {"content": "word " * 5}}]}) * count

    calibration = Calibration()
    for count in (4, 7, 10, 13, 16):
        counts = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5 * count}}
        usage(events(count) + sse(counts) + DONE, calibration=calibration, stream=True)
    assert usage(events(4), calibration=calibration, stream=True)["output_tokens"] == 20


def test_images_and_sound_are_not_text():
    blob, text = "A" * 100_000, "word " * 800
    parts = [
        {"type": "text", "text": text},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{blob}"}},
        {"type": "input_audio", "input_audio": {"data": blob}},
        {"type": "document", "source": {"type": "base64", "data": blob}},
    ]
    demand = call(messages=[{"content": parts, "images": [blob]}], images=[blob]).demand
    assert (demand.text_bytes, demand.media) == (len(text), 5)


def test_what_the_runtime_gave_is_kept_and_the_rest_is_estimated():
    start = typed("message_start", message={"usage": {"input_tokens": 99, "output_tokens": 1}})
    words = typed("content_block_delta", delta={"text": " word"}) * 5
    assert usage(start + words) == {"input_tokens": 99, "output_tokens": 5, "estimated": 1}
    assert usage(start + words, kind="ollama")["input_tokens"] < 99
    so_far = delta("abc", usage=USAGE) + delta(" more") * 2
    assert usage(so_far) == {"input_tokens": 12, "output_tokens": 5, "estimated": 1}
    assert usage(delta("a", usage=dict.fromkeys(USAGE, 0)))["estimated"] == 1
    assert usage(line(choices=[{"text": "abcd" * 50}]), JSON)["output_tokens"] == 50


def test_estimates_follow_a_models_calls_but_no_odd_call_or_caller():
    calibration = Calibration()

    def exact(caller, size, input_tokens, output_tokens):
        counts = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
        answer = delta("abcdef") * 20 + delta(finish="stop", usage=counts)
        usage(answer, SSE, calibration, caller, messages="a" * size)

    # A template of 40 tokens, 2 bytes a token, and 3 tokens an event.
    for caller in "ab":
        for size in range(100, 1000, 100):
            exact(caller, size, 40 + size // 2, 60)
    exact("a", 10, 10**6, 10**6)
    for _ in range(100):
        exact("odd", 500, 5, 5)

    for caller in ("a", "new"):
        cut = usage(delta("abcdef") * 10, SSE, calibration, caller, messages="a" * 2000)
        assert cut["input_tokens"] == pytest.approx(1040, rel=0.05)
        assert (cut["output_tokens"], cut["estimated"]) == (30, 1)
    guess = Meter(calibration, call(), "x", "a").admission_options()["max_output_tokens"]
    assert 60 < guess < 100


@pytest.mark.parametrize(
    ("base", "route", "path"),
    [
        ("", CHAT, CHAT),
        ("/v1", CHAT, CHAT),
        ("/v1beta/openai", CHAT, "/v1beta/openai/chat/completions"),
        ("/v1", "/v1/messages", "/v1/messages"),
        ("/anthropic", "/v1/messages", "/anthropic/v1/messages"),
        ("/v1", "/api/chat", "/api/chat"),
    ],
)
def test_a_route_joins_a_base_url_as_in_its_official_client(base, route, path):
    origin = "http://127.0.0.1:9"
    assert Upstream(placed(url=origin + base), route).url == origin + path


def test_rate_limits_are_news_only_when_low_or_recovered(monkeypatch):
    limits, now = rate_limits.RateLimits(), [0]
    monkeypatch.setattr(rate_limits, "monotonic", lambda: now[0])

    def news(at, remaining, names="anthropic-ratelimit-input-tokens-{}"):
        now[0] = at
        values = {"limit": "1000, 1000;w=60", "remaining": str(remaining), "reset": "6s"}
        found = limits.news("r", {names.format(part): value for part, value in values.items()})
        return [each["left"] for each in rate_limits.in_calls(found, 10, 30)]

    steps = [(0, 500), (1, 400), (1.1, 300), (1.1, 0), (1.2, 900), (2, 900), (3, 900), (4, "x")]
    assert [news(*step) for step in steps] == [[], [40], [], [0], [], [90], [], []]
    assert news(5, 400, "x-ratelimit-{}-tokens") == [10]
    assert news(6, 400, "ratelimit-{}") == [400]
