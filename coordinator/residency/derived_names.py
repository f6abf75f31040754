"""Names in Ollama that have a host's options built in, since its /v1 routes take none.

A derived name shares its base's weights, so calls to the two use one loaded model.
"""

import hashlib
import logging
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from coordinator.residency.adapter import HostLease, RuntimeFailure
from coordinator.residency.ollama_api import AnyObject, OllamaApi, Version

log = logging.getLogger("coordinator.host")

_SUFFIX = re.compile(r"-coordinator-[0-9a-f]{6}$")
_CREATES_FROM = [0, 5, 5]  # before it, /api/create took a Modelfile
_BUILT_FROM_SOURCE = [0, 0, 0]

Recipe = tuple[str, dict[str, Any]]
"""The digest of a base, and its options."""


def base_of(name: str) -> str:
    """The name itself, unless some agent has derived it."""
    return _SUFFIX.sub("", name)


class DerivedNames:
    def __init__(self, api: OllamaApi, lease: HostLease, owner: str) -> None:
        self._api, self._lease = api, lease
        # Hosts may share a folder of models, and each must leave the others' names alone.
        self._suffix = f"-coordinator-{hashlib.sha256(owner.encode()).hexdigest()[:6]}"
        self._made: dict[str, Recipe] = {}
        self._warned: set[str] = set()

    def name_for(self, base: str) -> str | None:
        return base + self._suffix if base in self._made else None

    async def update(self, wanted: Mapping[str, Recipe], installed: Collection[str]) -> None:
        """Make and remove names, a former agent's too. What fails is tried again next time."""
        present = {base_of(name) for name in installed if name.endswith(self._suffix)}
        for base, recipe in wanted.items():
            if self._lease.is_held and (base not in present or self._made.get(base) != recipe):
                await self._make(base, recipe)
        for base in (present | self._made.keys()) - wanted.keys():
            if self._lease.is_held:
                self._made.pop(base, None)
                with suppress(RuntimeFailure):
                    await self._api.ask(AnyObject, "delete", {"model": base + self._suffix})

    async def _make(self, base: str, recipe: Recipe) -> None:
        body = {"model": base + self._suffix, "from": base, "parameters": recipe[1]}
        try:
            version = (await self._api.ask(Version, "version")).version
            if _BUILT_FROM_SOURCE < [*map(int, re.findall(r"\d+", version)[:3])] < _CREATES_FROM:
                raise RuntimeFailure(f"that needs Ollama 0.5.5, and this is {version}")
            await self._api.ask(AnyObject, "create", body | {"stream": False})
        except RuntimeFailure as error:
            self._made.pop(base, None)
            if base not in self._warned:
                log.warning("%s: calls under /v1 will not get its options: %s", base, error)
            self._warned.add(base)
        else:
            self._made[base] = recipe
            self._warned.discard(base)
