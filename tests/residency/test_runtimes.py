"""The official clients, through the gateway, to real Ollama and llama-server."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coordinator import Coordinator
from tests.residency.agents import run_agent
from tests.residency.ollama_daemon import Daemon
from tests.support.waiting import wait_until

pytestmark = pytest.mark.inference

QUESTION = [{"role": "user", "content": "Name three colours."}]
ENDLESS = [{"role": "user", "content": "Write a very long story about a lighthouse keeper."}]
# Either model fits, and no two do.
BUDGET = "450MB"


@pytest.fixture
def daemon(setup, tmp_path):
    daemon = Daemon(setup, tmp_path)
    yield daemon
    daemon.kill()


class Stack:
    def __init__(self, service, co, agent):
        import ollama
        import openai

        self.co, self.agent = co, agent
        key, url = service.token("client", "acme"), f"{service.url}/inference"
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
        self.ollama = ollama.Client(url, headers={"Authorization": f"Bearer {key}"})
        self.errors = (openai.APIError, ollama.ResponseError)

    def stream(self, client, model, messages=QUESTION, tokens=8, **more):
        if client == "ollama":
            options = {"num_predict": tokens, "temperature": 0}
            return self.ollama.chat(model, messages, stream=True, options=options, **more)
        return self.openai.chat.completions.create(
            model=model, messages=messages, stream=True, max_tokens=tokens, temperature=0, **more
        )

    def history(self):
        wait_until(lambda: not self.co.leases())
        return sorted(self.co.history(), key=lambda call: call.id)

    def last_counts(self):
        call = self.history()[-1]
        assert (call.state, call.tenant) == ("completed", "acme")
        return call.input_tokens, call.output_tokens

    def states(self):
        return {m["model"]: m["state"] for m in self.co.models() if m["state"] != "unloaded"}


@pytest.fixture
def stack(setup, daemon, service, tmp_path):
    runtimes = {
        "ollama": {"kind": "ollama", "url": daemon.url},
        "cpp": {
            "kind": "llama-server",
            "program": str(setup.LLAMA_SERVER),
            "models": {
                "cpp": {
                    "file": str(setup.GGUF),
                    "memory": "300MB",
                    "context": 1024,
                    "args": ["--threads", 1],
                    "env": {"OMP_NUM_THREADS": 1},
                }
            },
        },
    }
    with (
        Coordinator(service.dsn) as co,
        run_agent(co.dsn, tmp_path, memory=BUDGET, runtimes=runtimes) as agent,
    ):
        wait_until(lambda: len(co.models()) == 3)
        yield Stack(service, co, agent)


def test_streams_and_token_counts_under_a_budget_that_fits_one_model(stack, daemon):
    for model in ("smol", "smol-q8:latest"):
        *parts, last = stack.stream("ollama", model)
        assert len(parts) > 1 and "".join(part.message.content for part in parts).strip()
        assert stack.last_counts() == (last.prompt_eval_count, last.eval_count)
        assert daemon.loaded() == [f"{model.removesuffix(':latest')}:latest"]

    for model, in_ollama in {"cpp": [], "smol": ["smol:latest"]}.items():
        *parts, last = stack.stream("openai", model, stream_options={"include_usage": True})
        assert len(parts) > 1 and "".join(p.choices[0].delta.content or "" for p in parts).strip()
        counts = (last.usage.prompt_tokens, last.usage.completion_tokens)
        assert stack.last_counts() == counts and min(counts) > 0

        # A caller that does not ask for the counts is not sent them, and history has them anyway.
        assert all(part.choices and not part.usage for part in list(stack.stream("openai", model)))
        assert stack.last_counts() == counts
        whole = stack.openai.chat.completions.create(model=model, messages=QUESTION, max_tokens=3)
        assert stack.last_counts() == (whole.usage.prompt_tokens, whole.usage.completion_tokens)
        assert daemon.loaded() == in_ollama
        assert len(stack.agent.runners("llama-server")) == (model == "cpp")

    evicted = [e["model"] for e in stack.co.model_events() if e["event"] == "unloaded"]
    assert evicted == ["cpp", "smol-q8", "smol"]
    assert [model.id for model in stack.openai.models.list()] == ["cpp", "smol", "smol-q8"]
    assert [model.model for model in stack.ollama.list().models] == [
        "smol-q8:latest",
        "smol:latest",
    ]
    assert [model.model for model in stack.ollama.ps().models] == ["smol:latest"]
    for client in ("openai", "ollama"):
        with pytest.raises(stack.errors, match="unknown model") as refusal:
            list(stack.stream(client, "nope"))
        assert refusal.value.status_code == 404


def test_killing_a_runtime_mid_answer_fails_that_call_alone(stack, daemon):
    for client, model in [("openai", "cpp"), ("ollama", "smol-q8"), ("openai", "smol-q8")]:
        with ThreadPoolExecutor() as pool:
            doomed = iter(stack.stream(client, model, ENDLESS, 900))
            next(doomed)
            in_ollama = psutil.Process(daemon.process.pid).children()
            [runner] = stack.agent.runners("llama-server") if model == "cpp" else in_ollama
            runner.suspend()
            others = [pool.submit(lambda c=client, m=model: list(stack.stream(c, m))) for _ in "12"]
            wait_until(lambda: len(stack.co.queue()) == 2)
            runner.kill()
            with pytest.raises(stack.errors):
                list(doomed)
            assert all(len(other.result()) > 1 for other in others)
        assert [call.state for call in stack.history()[-3:]] == ["failed", "completed", "completed"]


def test_the_agent_follows_what_ollama_really_holds(stack, daemon):
    daemon.ask("generate", model="smol")
    wait_until(lambda: stack.states() == {"smol": "ready"})
    [held] = daemon.ask("ps").json()["models"]
    wait_until(lambda: stack.co.model_hosts()[0]["model_bytes"] == held["size"])
    daemon.ask("generate", model="smol", keep_alive=0)
    wait_until(lambda: stack.states() == {})

    # A second name for the same weights is the same model.
    daemon.ask("copy", source="smol-q8", destination="a-copy")
    wait_until(lambda: any("a-copy" in model["names"] for model in stack.co.models()))
    list(stack.stream("ollama", "a-copy", keep_alive="300"))
    assert stack.states() == {"smol-q8": "ready"}
    [held] = daemon.ask("ps").json()["models"]
    assert int(held["expires_at"][:4]) > 2200, "Ollama has a timer of its own"

    daemon.kill()
    with pytest.raises(stack.errors, match="does not answer") as refusal:
        list(stack.stream("ollama", "smol-q8"))
    assert refusal.value.status_code == 503
    wait_until(lambda: stack.states() == {})
    daemon.start()
    wait_until(lambda: all(model["available"] for model in stack.co.models()))
    assert list(stack.stream("ollama", "smol-q8"))[-1].done

    assert stack.agent.stop() == 0
    assert daemon.loaded() == []
