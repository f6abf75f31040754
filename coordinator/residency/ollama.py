"""Ollama: a shared daemon, which holds a model for as long as its keep-alive says.

Models are loaded to stay, so that the database alone decides when one expires. Names that share a
weights file are loaded together, and so are one model here.
"""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from coordinator.model_names import model_key
from coordinator.residency.adapter import (
    REQUEST_TIMEOUT,
    Adapter,
    AgentContext,
    RuntimeFailure,
    Unreachable,
)
from coordinator.residency.config import OllamaModel, OllamaSettings
from coordinator.residency.derived_names import DerivedNames, base_of
from coordinator.residency.ollama_api import AnyObject, Description, Entry, Listing, OllamaApi

log = logging.getLogger("coordinator.host")

# Until a model has been loaded once, its size on disk and this much more stand for its memory.
_OVERHEAD = 1.2
_UNLOAD_TIMEOUT = 60.0
# A call that differs in one of these makes Ollama load the model again.
_LOAD_OPTIONS = {"num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread"}


@dataclass(frozen=True)
class _Manifest:
    file: str
    generates: bool = True
    parameters: frozenset[str] = frozenset()


@dataclass
class _Weights:
    names: list[str]
    estimate: int
    generates: bool


class Ollama(Adapter):
    control = "keep-alive"
    settings: OllamaSettings

    def __init__(self, name: str, settings: OllamaSettings, context: AgentContext) -> None:
        super().__init__(name, settings, context)
        self._api = OllamaApi(self._http, settings.url)
        self._derived = DerivedNames(self._api, self._lease, f"{context.host_name}/{name}")
        self._configured = {model_key(name): model for name, model in settings.models.items()}
        self._described: dict[str, _Manifest] = {}
        self._details: dict[str, dict[str, Any]] = {}
        self._listing = asyncio.Lock()
        self._installed: dict[str, _Weights] | None = None
        self._loaded_bytes: dict[str, int] = {}
        self._bytes_at_load: dict[str, int] = {}

    def declarations(self) -> list[dict[str, Any]] | None:
        if self._installed is None:
            return None
        declarations = []
        for model, weights in self._installed.items():
            names = {name: name for name in weights.names}
            names |= {f"{name}:latest": f"{name}:latest" for name in names if ":" not in name}
            for name in weights.names:
                names |= dict.fromkeys(self.settings_of(name).aliases, name)
            # A call with a larger context makes a model grow, but only until it is next loaded.
            seen = max(self._loaded_bytes.get(model, 0), self._bytes_at_load.get(model, 0))
            memory = self.settings_of(model).memory or seen or weights.estimate
            declared = self._declare(model, memory, self.settings.url, names)
            details = {
                name: self._details[own]
                for name, sent in declared["names"].items()
                if (own := _without_latest(sent)) in self._details
            }
            declarations.append(declared | {"seen_bytes": seen, "details": details})
        return declarations

    def settings_of(self, model: str) -> OllamaModel:
        return self._configured.get(model_key(model)) or OllamaModel()

    async def loaded_models(self) -> Collection[str]:
        await self._list_installed()
        return await self._list_loaded()

    async def load(self, model: str) -> None:
        options = self._details.get(model, {}).get("options", {})
        await self._set_keep_alive(model, -1, options, timeout=None)
        if size := (await self._list_loaded()).get(model):
            self._bytes_at_load[model] = size

    async def unload(self, model: str) -> None:
        try:
            async with asyncio.timeout(_UNLOAD_TIMEOUT):
                await self._list_installed()
                if model in await self._list_loaded():
                    await self._set_keep_alive(model, 0, {}, timeout=REQUEST_TIMEOUT)
                pause = 0.005
                # It answers before the model has gone.
                while model in await self._list_loaded():  # noqa: ASYNC110
                    await asyncio.sleep(pause := min(pause * 1.5, 0.25))
        except Unreachable:
            self._loaded_bytes = {}  # its models went with it
        except TimeoutError:
            raise RuntimeFailure(f"Ollama still holds it after {_UNLOAD_TIMEOUT:g} s") from None

    async def close(self) -> None:
        await self._derived.update({}, ())

    async def _set_keep_alive(
        self, model: str, keep_alive: int, options: dict[str, Any], timeout: float | None
    ) -> None:
        weights = (self._installed or {}).get(model)
        body = {"model": model, "keep_alive": keep_alive, "options": options}
        await self._lease.wait_until_held()
        if keep_alive and weights and not weights.generates:
            await self._api.ask(AnyObject, "embed", body | {"input": []}, timeout)
        else:
            await self._api.ask(AnyObject, "generate", body | {"stream": False}, timeout)

    async def _list_loaded(self) -> dict[str, int]:
        entries = (await self._api.ask(Listing, "ps")).models or []
        model_of = {n: model for model, w in (self._installed or {}).items() for n in w.names}
        self._loaded_bytes = Counter()
        for entry in entries:  # after a pull, a model's old and new weights may both be loaded
            name = _without_latest(base_of(entry.name))
            self._loaded_bytes[model_of.get(name, name)] += entry.size
        return self._loaded_bytes

    async def _list_installed(self) -> None:
        async with self._listing:
            listed = (await self._api.ask(Listing, "tags")).models or []
            entries = {
                _without_latest(entry.name): entry
                for entry in listed
                # A cloud model would take calls off this host.
                if not entry.remote_host and base_of(entry.name) == entry.name
            }
            manifests = {name: await self._describe(entry) for name, entry in entries.items()}
            installed = self._by_weights(entries, manifests)
            options = {
                name: given
                for weights in installed.values()
                for name in weights.names
                if (given := self._options_of(name, manifests[name], weights))
            }
            await self._derived.update(
                {entries[name].name: (entries[name].digest, options[name]) for name in options},
                [entry.name for entry in listed],
            )
            if self._installed is None:
                for name in self._configured.keys() - map(model_key, entries):
                    log.warning("runtime %s: Ollama has no model %r yet", self.name, name)
            self._installed = installed
            self._details = {name: {"options": given} for name, given in options.items()}
            for name, details in self._details.items():
                if derived := self._derived.name_for(entries[name].name):
                    details["v1_model"] = derived

    def _by_weights(
        self, entries: dict[str, Entry], manifests: dict[str, _Manifest]
    ) -> dict[str, _Weights]:
        by_file: dict[str, _Weights] = {}
        for name, manifest in manifests.items():
            estimate = int(entries[name].size * _OVERHEAD)
            by_file.setdefault(manifest.file, _Weights([], estimate, manifest.generates))
            by_file[manifest.file].names.append(name)
        known = self._installed or {}
        for weights in by_file.values():
            # A new name for its weights must not rename a model that may be loaded.
            weights.names.sort(
                key=lambda n: (n not in known, model_key(n) not in self._configured, n)
            )
        return dict(sorted((weights.names[0], weights) for weights in by_file.values()))

    def _options_of(self, name: str, manifest: _Manifest, weights: _Weights) -> dict[str, Any]:
        """Its own, over those with which its weights are loaded, unless its Modelfile differs."""
        shared = {
            option: value
            for other in reversed(weights.names)
            for option, value in self.settings_of(other).options.items()
            if option in _LOAD_OPTIONS - manifest.parameters
        }
        return shared | self.settings_of(name).options

    async def _describe(self, entry: Entry) -> _Manifest:
        if entry.digest not in self._described:
            try:
                shown = await self._api.ask(Description, "show", {"model": entry.name})
            except RuntimeFailure:  # one damaged model says nothing of the others
                return _Manifest(entry.digest)
            file = re.search(r"^FROM (.+)", shown.modelfile, re.MULTILINE)
            self._described[entry.digest] = _Manifest(
                file[1] if file else entry.digest,
                "completion" in shown.capabilities,
                frozenset(re.findall(r"^\w+", shown.parameters, re.MULTILINE)),
            )
        return self._described[entry.digest]


def _without_latest(name: str) -> str:
    return name.removesuffix(":latest")
