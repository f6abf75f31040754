"""Ollama: a shared daemon, which holds a model for as long as its keep-alive says.

Models are loaded to stay, so that the database alone decides when one expires. Names that share a
weights file share one runner, and so are one model here.
"""

import asyncio
import logging
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from coordinator.residency.adapter import (
    PROBE_TIMEOUT,
    Adapter,
    RuntimeFault,
    Surroundings,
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


class _Done(BaseModel):
    pass


Answer = TypeVar("Answer", bound=BaseModel)


@dataclass
class _Weights:
    names: list[str]
    estimate: int
    generates: bool


class Ollama(Adapter):
    control = "keep-alive"

    def __init__(self, name: str, settings: OllamaSettings, around: Surroundings) -> None:
        super().__init__(name, settings, around)
        self._url = settings.url
        self._configured = {_short(name): model for name, model in settings.models.items()}
        self._described: dict[str, tuple[str, bool]] = {}
        self._installed: dict[str, _Weights] | None = None
        self._held: dict[str, int] = {}
        self._measured: dict[str, int] = {}

    def offers(self) -> list[dict[str, Any]] | None:
        if self._installed is None:
            return None
        offers = []
        for model, weights in self._installed.items():
            names = {name: name for name in weights.names}
            names |= {f"{name}:latest": f"{name}:latest" for name in names if ":" not in name}
            for name in weights.names:
                names |= dict.fromkeys(self.settings_of(name).aliases, name)
            # A call with a larger context makes a model grow, but only until it is next loaded.
            seen = max(self._held.get(model, 0), self._measured.get(model, 0))
            memory = self.settings_of(model).memory or seen or weights.estimate
            offers.append(self._offer(model, memory, self._url, names) | {"seen_bytes": seen})
        return offers

    def settings_of(self, model: str) -> OllamaModel:
        return self._configured.get(model) or OllamaModel()

    async def survey(self) -> Collection[str]:
        await self._list_installed()
        return await self._list_loaded()

    async def load(self, model: str) -> None:
        await self._keep(model, -1, self.settings_of(model).options, timeout=None)
        if size := (await self._list_loaded()).get(model):
            self._measured[model] = size

    async def unload(self, model: str) -> None:
        try:
            async with asyncio.timeout(_UNLOAD_TIMEOUT):
                await self._list_installed()
                if model in await self._list_loaded():
                    await self._keep(model, 0, {}, timeout=PROBE_TIMEOUT)
                pause = 0.005
                # It answers before the model has gone.
                while model in await self._list_loaded():  # noqa: ASYNC110
                    await asyncio.sleep(pause := min(pause * 1.5, 0.25))
        except Unreachable:
            self._held = {}  # its runners went with it
        except TimeoutError:
            raise RuntimeFault(f"Ollama still holds it after {_UNLOAD_TIMEOUT:g} s") from None

    async def _keep(
        self, model: str, keep_alive: int, options: dict[str, Any], timeout: float | None
    ) -> None:
        weights = (self._installed or {}).get(model)
        body = {"model": model, "keep_alive": keep_alive, "options": options}
        await self._tenure.held()
        if keep_alive and weights and not weights.generates:
            await self._ask(_Done, "embed", body | {"input": []}, timeout)
        else:
            await self._ask(_Done, "generate", body | {"stream": False}, timeout)

    async def _list_loaded(self) -> dict[str, int]:
        entries = (await self._ask(_Listing, "ps")).models or []
        owners = {n: model for model, w in (self._installed or {}).items() for n in w.names}
        self._held = {owners.get(_short(e.name), _short(e.name)): e.size for e in entries}
        return self._held

    async def _list_installed(self) -> None:
        by_file: dict[str, _Weights] = {}
        for entry in (await self._ask(_Listing, "tags")).models or []:
            if not entry.remote_host:  # a cloud model would take calls off this host
                file, generates = await self._describe(entry)
                estimate = int(entry.size * _OVERHEAD)
                by_file.setdefault(file, _Weights([], estimate, generates))
                by_file[file].names.append(_short(entry.name))
        known = self._installed or {}
        installed = {}
        for weights in by_file.values():
            # A further name must not rename a model that may be loaded.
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
                shown = await self._ask(_Description, "show", {"model": entry.name})
            except RuntimeFault:  # one damaged model says nothing of the others
                return entry.digest, True
            file = re.search(r"^FROM (.+)", shown.modelfile, re.MULTILINE)
            generates = "completion" in shown.capabilities
            self._described[entry.digest] = file[1] if file else entry.digest, generates
        return self._described[entry.digest]

    async def _ask(
        self,
        shape: type[Answer],
        route: str,
        body: object = None,
        timeout: float | None = PROBE_TIMEOUT,
    ) -> Answer:
        url = f"{self._url}/api/{route}"
        answer = await send(self._http, "POST" if body else "GET", url, body, timeout)
        if not answer.is_success:
            raise RuntimeFault(f"{url} answered {answer.status_code}: {answer.text[:1000]}")
        try:
            return shape.model_validate_json(answer.content)
        except ValidationError:
            raise RuntimeFault(f"{url} does not answer as Ollama does") from None


def _short(name: str) -> str:
    return name.removesuffix(":latest")
