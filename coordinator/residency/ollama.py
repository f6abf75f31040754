"""Ollama: a shared daemon, which holds a model for as long as its keep-alive says.

Models are loaded to stay, so that the database alone decides when one expires. Names that share a
weights file are loaded together, and so are one model here.
"""

import asyncio
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from coordinator.residency.adapter import (
    REQUEST_TIMEOUT,
    Adapter,
    AgentContext,
    RuntimeFailure,
    Unreachable,
    send,
)
from coordinator.residency.config import OllamaModel, OllamaSettings

log = logging.getLogger("coordinator.host")

# Until a model has been loaded once, its size on disk and this much more stand for its memory.
_OVERHEAD = 1.2
_UNLOAD_TIMEOUT = 60.0


class _Entry(BaseModel):
    name: str
    digest: str
    size: int
    remote_host: str | None = None


class _Listing(BaseModel):
    models: list[_Entry] | None


class _Description(BaseModel):
    modelfile: str = ""
    capabilities: list[str] = ["completion"]


class _AnyObject(BaseModel):
    """Any JSON object."""


Answer = TypeVar("Answer", bound=BaseModel)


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
        self._configured = {_without_latest(name): model for name, model in settings.models.items()}
        self._described: dict[str, tuple[str, bool]] = {}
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
            declarations.append(declared | {"seen_bytes": seen})
        return declarations

    def settings_of(self, model: str) -> OllamaModel:
        return self._configured.get(model) or OllamaModel()

    async def loaded_models(self) -> Collection[str]:
        await self._list_installed()
        return await self._list_loaded()

    async def load(self, model: str) -> None:
        await self._set_keep_alive(model, -1, self.settings_of(model).options, timeout=None)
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

    async def _set_keep_alive(
        self, model: str, keep_alive: int, options: dict[str, Any], timeout: float | None
    ) -> None:
        weights = (self._installed or {}).get(model)
        body = {"model": model, "keep_alive": keep_alive, "options": options}
        await self._lease.wait_until_held()
        if keep_alive and weights and not weights.generates:
            await self._request(_AnyObject, "embed", body | {"input": []}, timeout)
        else:
            await self._request(_AnyObject, "generate", body | {"stream": False}, timeout)

    async def _list_loaded(self) -> dict[str, int]:
        entries = (await self._request(_Listing, "ps")).models or []
        model_of = {n: model for model, w in (self._installed or {}).items() for n in w.names}
        sizes = {_without_latest(entry.name): entry.size for entry in entries}
        self._loaded_bytes = {model_of.get(name, name): size for name, size in sizes.items()}
        return self._loaded_bytes

    async def _list_installed(self) -> None:
        by_file: dict[str, _Weights] = {}
        for entry in (await self._request(_Listing, "tags")).models or []:
            if not entry.remote_host:  # a cloud model would take calls off this host
                file, generates = await self._describe(entry)
                estimate = int(entry.size * _OVERHEAD)
                by_file.setdefault(file, _Weights([], estimate, generates))
                by_file[file].names.append(_without_latest(entry.name))
        known = self._installed or {}
        installed = {}
        for weights in by_file.values():
            # A new name for its weights must not rename a model that may be loaded.
            weights.names.sort(key=lambda n: (n not in known, n not in self._configured, n))
            installed[weights.names[0]] = weights
        if self._installed is None:
            names = {name for weights in installed.values() for name in weights.names}
            for name in self._configured.keys() - names:
                log.warning("runtime %s: Ollama has no model %r yet", self.name, name)
        self._installed = dict(sorted(installed.items()))

    async def _describe(self, entry: _Entry) -> tuple[str, bool]:
        if entry.digest not in self._described:
            try:
                shown = await self._request(_Description, "show", {"model": entry.name})
            except RuntimeFailure:  # one damaged model says nothing of the others
                return entry.digest, True
            file = re.search(r"^FROM (.+)", shown.modelfile, re.MULTILINE)
            generates = "completion" in shown.capabilities
            self._described[entry.digest] = file[1] if file else entry.digest, generates
        return self._described[entry.digest]

    async def _request(
        self,
        shape: type[Answer],
        route: str,
        body: object = None,
        timeout: float | None = REQUEST_TIMEOUT,
    ) -> Answer:
        url = f"{self.settings.url}/api/{route}"
        answer = await send(self._http, "POST" if body else "GET", url, body, timeout)
        if not answer.is_success:
            raise RuntimeFailure(f"{url} answered {answer.status_code}: {answer.text[:1000]}")
        try:
            return shape.model_validate_json(answer.content)
        except ValidationError:
            raise RuntimeFailure(f"{url} does not answer as Ollama does") from None


def _without_latest(name: str) -> str:
    return name.removesuffix(":latest")
