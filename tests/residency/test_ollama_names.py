"""How the agent carries a host's options into Ollama, against a toy that only keeps names."""

import json
import math

import httpx
import pytest
from aiohttp import web

from coordinator.residency.adapter import AgentContext, HostLease
from coordinator.residency.config import HostSettings, OllamaSettings
from coordinator.residency.ollama import Ollama

OPTIONS = {"num_ctx": 8192, "temperature": 0}


class ToyOllama:
    def __init__(self):
        self.version, self.loaded, self.creations = "0.24.0", [], 0
        self.models = {"a:latest": {"file": "one"}, "other:7b": {"file": "two"}}

    async def answer(self, request):
        body = await request.json() if request.can_read_body else {}
        match request.match_info["route"]:
            case "version":
                return web.json_response({"version": self.version})
            case "tags" | "ps" as route:
                names = self.loaded if route == "ps" else self.models
                listed = [
                    {"name": n, "digest": json.dumps(self.models[n]), "size": 1} for n in names
                ]
                return web.json_response({"models": listed})
            case "show":
                model = self.models[body["model"]]
                lines = [f"{name} {value}" for name, value in model.items()]
                shown = {"modelfile": f"FROM {model['file']}", "parameters": "\n".join(lines)}
                return web.json_response(shown)
            case "create":
                self.creations += 1
                self.models[body["model"]] = self.models[body["from"]] | body["parameters"]
                return web.json_response({"status": "success"})
            case "delete":
                del self.models[body["model"]]
                return web.Response()

    def adapter(self, host="h", deadline=math.inf, **models):
        lease = HostLease()
        lease.extend(deadline)
        settings = OllamaSettings(kind="ollama", url=self.url, models=models)
        return Ollama("o", settings, AgentContext(host, HostSettings(memory=1), self.http, lease))

    def derived(self):
        return {name: model for name, model in self.models.items() if "coordinator" in name}


@pytest.fixture
async def toy():
    toy, app = ToyOllama(), web.Application()
    app.router.add_route("*", "/api/{route}", toy.answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    toy.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    async with httpx.AsyncClient(trust_env=False, verify=False) as toy.http:
        yield toy
    await runner.cleanup()


async def details(adapter):
    await adapter.loaded_models()
    return {name: d for model in adapter.declarations() for name, d in model["details"].items()}


async def test_a_derived_name_follows_its_base_and_is_never_a_model(toy):
    adapter = toy.adapter(**{"library/A:latest": {"options": OPTIONS, "aliases": ["gpt"]}})
    declared = await details(adapter)
    [name] = toy.derived()
    assert toy.models[name] == {"file": "one"} | OPTIONS
    assert declared == {n: {"options": OPTIONS, "v1_model": name} for n in ("a", "a:latest", "gpt")}
    toy.loaded = [name, "a:latest"]
    assert await adapter.loaded_models() == {"a": 2}
    assert [[*m["names"]] for m in adapter.declarations()] == [[*declared], ["other:7b"]]
    assert toy.creations == 1

    toy.loaded, toy.models["a:latest"] = [], {"file": "pulled"}
    assert await details(adapter) == declared and toy.models[name]["file"] == "pulled"
    del toy.models[name]
    assert await details(adapter) == declared and name in toy.models
    del toy.models["a:latest"]
    assert await details(adapter) == {} and toy.derived() == {}


async def test_an_agent_tidies_after_its_predecessor_and_no_other_host(toy):
    await details(toy.adapter("elsewhere", a={"options": OPTIONS}))
    theirs = toy.derived()
    await details(toy.adapter(a={"options": OPTIONS}))
    changed = await details(toy.adapter(a={"options": {"num_ctx": 99}}))
    assert toy.models[changed["a"]["v1_model"]] == {"file": "one", "num_ctx": 99}

    await details(toy.adapter(deadline=0, **{"other:7b": {"options": OPTIONS}}))
    assert toy.derived().keys() == {*theirs, changed["a"]["v1_model"]}, "it does not hold the host"
    assert await details(toy.adapter()) == {} and toy.derived() == theirs
    await details(last := toy.adapter(a={"options": OPTIONS}))
    await last.close()
    assert toy.derived() == theirs


async def test_names_that_share_weights_share_only_how_they_are_loaded(toy):
    toy.models |= {"twin:1": {"file": "one"}, "long:1": {"file": "one", "num_ctx": 32768}}
    declared = await details(toy.adapter(a={"options": OPTIONS}))
    assert declared["twin:1"]["options"] == {"num_ctx": 8192}
    assert "long:1" not in declared


async def test_an_old_ollama_is_not_asked_to_derive(toy, caplog):
    toy.version, adapter = "0.5.4", toy.adapter(a={"options": OPTIONS})
    for _ in range(2):
        assert (await details(adapter))["a"] == {"options": OPTIONS}
    assert toy.creations == 0 and caplog.text.count("needs Ollama 0.5.5") == 1
    toy.version = "0.10.0-rc1"
    assert "v1_model" in (await details(adapter))["a"]
