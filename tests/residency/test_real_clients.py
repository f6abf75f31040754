"""What applications use, changed only in base URL and key, against real Ollama and llama-server."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coordinator import Coordinator
from tests.residency.agents import run_agent
from tests.residency.ollama_daemon import Daemon
from tests.support.server import database
from tests.support.service import run_service
from tests.support.waiting import wait_until

pytestmark = pytest.mark.inference

HI = [{"role": "user", "content": "Name three colours."}]
BRIEF = {"num_predict": 3, "temperature": 0}
CONTEXT = 1536  # neither the daemon's default nor the model's most


class Rig:
    def __init__(self, service, co, daemon):
        self.service, self.co, self.daemon = service, co, daemon
        self.url, self.key = f"{service.url}/inference", service.token("client", "acme")
        self.headers = {"Authorization": f"Bearer {self.key}"}
        self.openai, self.anthropic, self.ollama = self.clients(self.key)

    def clients(self, key):
        import anthropic
        import ollama
        import openai

        return (
            openai.OpenAI(base_url=f"{self.url}/v1", api_key=key),
            anthropic.Anthropic(base_url=self.url, api_key=key),
            ollama.Client(self.url, headers={"Authorization": f"Bearer {key}"}),
        )

    def runner(self):
        """The process that holds Ollama's one loaded model, and its context."""
        [loaded] = self.daemon.ask("ps").json()["models"]
        [process] = wait_until(
            lambda: len(found := psutil.Process(self.daemon.process.pid).children()) == 1 and found
        )
        return process.pid, loaded["context_length"]


@pytest.fixture(scope="module")
def rig(setup, server_dsn, template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    daemon = Daemon(setup, folder)
    model = {"aliases": ["team/gpt:mini"], "options": {"num_ctx": CONTEXT}}
    cpp = {"file": str(setup.GGUF), "memory": "300MB", "context": 512, "args": ["--threads", 1]}
    runtimes = {
        "ollama": {"kind": "ollama", "url": daemon.url, "models": {"smol-q8": model}},
        "cpp": {
            "kind": "llama-server",
            "program": str(setup.LLAMA_SERVER),
            "models": {"cpp": cpp | {"env": {"OMP_NUM_THREADS": 1}}},
        },
    }
    try:
        daemon.ask("copy", source="smol-q8", destination="twin").raise_for_status()
        with (
            pytest.MonkeyPatch.context() as patch,
            database(server_dsn, template) as dsn,
            run_agent(dsn, folder, memory="2GB", runtimes=runtimes),
            run_service(dsn) as service,
            Coordinator(dsn) as co,
        ):
            # No tracing, and no key or address of the developer's.
            for name in list(os.environ):
                if name.startswith(("LANGCHAIN_", "LANGSMITH_", "OPENAI_", "ANTHROPIC_")):
                    patch.delenv(name)
            patch.setenv("no_proxy", "*")
            wait_until(lambda: len(co.models()) == 3)
            yield Rig(service, co, daemon)
        left = {model["name"] for model in daemon.ask("tags").json()["models"]}
        assert left == {"smol:latest", "smol-q8:latest", "twin:latest"}
    finally:
        daemon.kill()


def test_a_hosts_context_holds_on_every_route_and_under_every_name(rig):
    rig.ollama.generate("smol-q8")
    runner = rig.runner()
    assert runner[1] == CONTEXT
    for name in ("Library/Smol-Q8:latest", "team/gpt:mini", "twin"):
        rig.openai.chat.completions.create(model=name, messages=HI, max_tokens=1)
        assert rig.runner() == runner
        rig.ollama.chat(name, HI, options={"num_predict": 1})
        assert rig.runner() == runner
        rig.anthropic.messages.create(model=name, messages=HI, max_tokens=1)
        assert rig.runner() == runner


def test_ollamas_client(rig):
    import ollama

    client = rig.ollama
    listed = {model.model: model for model in client.list().models}
    assert [*listed] == ["smol-q8:latest", "smol:latest", "team/gpt:mini", "twin:latest"]
    assert listed["team/gpt:mini"].details.quantization_level == "Q8_0"
    assert all(len(model.digest) == 64 and model.modified_at for model in listed.values())

    assert client.show("smol").modelinfo["llama.context_length"] == 8192
    assert "smol:latest" not in rig.daemon.loaded()
    shown = client.show("team/gpt:mini")
    assert shown.modelinfo["llama.context_length"] == CONTEXT
    assert ["num_ctx", str(CONTEXT)] in map(str.split, shown.parameters.splitlines())
    assert "completion" in shown.capabilities and "im_start" in shown.template
    assert client.show("cpp").modelinfo["unknown.context_length"] == 512

    assert client.chat("smol-q8", keep_alive="1h").done_reason == "load"
    assert {model.context_length for model in client.ps().models} == {CONTEXT}
    whole = client.generate("smol-q8", "Hello", options=BRIEF).response
    parts = client.generate("smol-q8", "Hello", options=BRIEF, stream=True)
    assert whole and "".join(part.response for part in parts) == whole
    assert len(client.embed("smol-q8", ["a", "b"]).embeddings) == 2
    assert client.generate("smol-q8", keep_alive=0).done_reason == "unload"
    wait_until(lambda: not client.ps().models and not rig.daemon.loaded())

    for call in (client.show, client.generate):
        with pytest.raises(ollama.ResponseError, match="unknown model") as refusal:
            call("nope")
        assert refusal.value.status_code == 404


def test_openais_client(rig):
    import openai

    client = rig.openai
    names = [model.id for model in client.models.list()]
    assert names == ["cpp", "smol", "smol-q8", "team/gpt:mini", "twin"]
    assert [client.models.retrieve(name).id for name in names] == names
    assert len(client.embeddings.create(model="smol-q8", input="a").data[0].embedding) == 576
    asked = {"model": "smol-q8", "input": "Name three colours.", "max_output_tokens": 3}
    assert client.responses.create(**asked).output_text
    assert "response.output_text.delta" in {
        event.type for event in client.responses.create(**asked, stream=True)
    }
    with pytest.raises(openai.NotFoundError, match="unknown model"):
        client.models.retrieve("nope")


def test_anthropics_client(rig):
    import anthropic

    client = rig.anthropic
    assert [model.id for model in client.models.list()][:2] == ["cpp", "smol"]
    assert client.models.retrieve("team/gpt:mini").created_at.year == 1970
    for model in ("smol-q8", "cpp"):
        assert client.messages.create(model=model, messages=HI, max_tokens=3).content[0].text
        with client.messages.stream(model=model, messages=HI, max_tokens=3) as stream:
            assert "".join(stream.text_stream).strip()
    assert client.messages.count_tokens(model="cpp", messages=HI).input_tokens > 3
    with pytest.raises(anthropic.NotFoundError, match="unknown model") as refusal:
        client.messages.create(model="nope", messages=HI, max_tokens=3)
    assert refusal.value.body["error"]["type"] == "not_found_error"
    with pytest.raises(anthropic.AuthenticationError):
        rig.clients("wrong")[1].models.list()


def test_no_client_repeats_a_cancelled_call(rig):
    calls = [rig.openai.chat.completions.create, rig.anthropic.messages.create]
    with ThreadPoolExecutor() as pool, rig.co.acquire("inference", model="cpp", timeout=60):
        for call in calls:
            waiting = pool.submit(call, model="cpp", messages=HI, max_tokens=1)
            [queued] = wait_until(rig.co.queue)
            rig.co.cancel(queued["id"])
            assert waiting.exception(30).status_code == 409


def test_no_client_repeats_a_call_over_its_budget(rig):
    rig.co.set_budget("little", {"tokens": 1})
    openai, anthropic, _ = rig.clients(rig.service.token("client", budget="little"))
    for create in (openai.chat.completions.create, anthropic.messages.create):
        with pytest.raises(Exception, match="little") as refusal:
            create(model="cpp", messages=HI, max_tokens=5)
        answer = refusal.value.response
        assert (answer.status_code, answer.request.headers["x-stainless-retry-count"]) == (402, "0")


def test_langchain(rig):
    from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

    rig.ollama.generate("smol-q8")
    runner = rig.runner()
    given = {
        "model": "smol-q8",
        "base_url": rig.url,
        "client_kwargs": {"headers": rig.headers},
        "validate_model_on_init": True,
    }
    chat = ChatOllama(**given, **BRIEF)
    answer = chat.invoke("Name three colours.")
    assert answer.content and answer.usage_metadata["output_tokens"] == 3
    assert "".join(part.content for part in chat.stream("Name three colours.")) == answer.content
    assert OllamaLLM(**given, **BRIEF).invoke("Name three colours.")
    assert len(OllamaEmbeddings(**given).embed_query("a")) == 576
    assert rig.runner() == runner


def test_llamaindex(rig):
    from llama_index.embeddings.ollama import OllamaEmbedding
    from llama_index.llms.ollama import Ollama

    rig.ollama.generate("smol-q8")
    runner = rig.runner()
    llm = Ollama("smol-q8", rig.url, headers=rig.headers, additional_kwargs=BRIEF)
    assert llm.metadata.context_window == CONTEXT
    whole = llm.complete("Name three colours.").text
    *_, last = llm.stream_complete("Name three colours.")
    assert whole and last.text == whole
    embedder = OllamaEmbedding("smol-q8", rig.url, client_kwargs={"headers": rig.headers})
    assert len(embedder.get_text_embedding("a")) == 576
    assert rig.runner() == runner
