"""What the agent needs of a runtime, and the advisory runtime, which needs the least."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import httpx

from coordinator.db.waiting import Flag
from coordinator.residency.config import (
    AdvisorySettings,
    HostSettings,
    ModelSettings,
    RuntimeSettings,
)

PROBE_TIMEOUT = 5.0


class RuntimeFault(Exception):
    """A runtime did not do as it was asked."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Tenure:
    """For how long this agent surely holds its host, on the monotonic clock."""

    def __init__(self) -> None:
        self.deadline = 0.0
        self._extended = Flag()

    def extend(self, deadline: float) -> None:
        self.deadline = deadline
        self._extended.set()

    async def held(self) -> None:
        """Await this before each change to a runtime: the host may be a successor's by now."""
        while time.monotonic() >= self.deadline:
            self._extended.clear()
            await self._extended.await_set()


@dataclass(frozen=True)
class Surroundings:
    host: HostSettings
    http: httpx.AsyncClient
    tenure: Tenure


class Adapter(ABC):
    control: ClassVar[str]

    def __init__(self, name: str, settings: RuntimeSettings, around: Surroundings) -> None:
        self.name = name
        self.kind = settings.kind
        self.changed = Flag()
        """Set by the adapter when it should be surveyed without delay."""
        self._parallel = settings.parallel
        self._host, self._http, self._tenure = around.host, around.http, around.tenure

    @abstractmethod
    def offers(self) -> list[dict[str, Any]] | None:
        """Its models, as `sync_model_host` takes them. None until they are known."""

    @abstractmethod
    def settings_of(self, model: str) -> ModelSettings: ...

    @abstractmethod
    async def survey(self) -> Collection[str]:
        """The models that it holds now. Raises RuntimeFault if it does not answer."""

    @abstractmethod
    async def load(self, model: str) -> None:
        """Return once the model is ready."""

    @abstractmethod
    async def unload(self, model: str) -> None:
        """Return once the model's memory is seen to be free."""

    async def check(self, model: str) -> bool:
        """Whether a model that is under suspicion can go on. If not, its memory is free."""
        return model in await self.survey()

    def last_words(self, model: str) -> RuntimeFault | None:
        """How the model's runner ended, if that is known."""
        return None

    def renewed(self) -> None:  # noqa: B027
        """The tenure has been extended."""

    async def close(self) -> None:  # noqa: B027
        """Stop whatever must not outlive the agent."""

    def _offer(
        self, model: str, memory: int | str, url: str | None, names: Mapping[str, str]
    ) -> dict[str, Any]:
        """`names` maps what a request may say to what the runtime is told."""
        settings = self.settings_of(model)
        return {
            "name": model,
            "memory": memory,
            "url": url,
            "names": {**names, **dict.fromkeys(settings.aliases, names[model])},
            "parallel": settings.parallel or self._parallel,
            "priority": settings.priority,
            "keep_alive": settings.keep_alive or self._host.keep_alive,
            "pinned": settings.pinned,
            "reserved": settings.reserved,
        }


class Advisory(Adapter):
    """Memory that somebody else controls. It is counted for as long as its server is up."""

    control = "advisory"

    def __init__(self, name: str, settings: AdvisorySettings, around: Surroundings) -> None:
        super().__init__(name, settings, around)
        self._settings = settings

    def offers(self) -> list[dict[str, Any]]:
        return [
            self._offer(name, model.memory, self._settings.url, {name: model.runtime_model or name})
            for name, model in self._settings.models.items()
        ]

    def settings_of(self, model: str) -> ModelSettings:
        return self._settings.models.get(model) or ModelSettings()

    async def survey(self) -> Collection[str]:
        if self._settings.url and self._settings.health:
            await probe(self._http, self._settings.url + self._settings.health)
        return self._settings.models

    async def load(self, model: str) -> None:
        await self.survey()

    async def unload(self, model: str) -> None:
        """Not ours to free."""


class Unreachable(RuntimeFault):
    """Nothing listens at the runtime's address."""


async def probe(http: httpx.AsyncClient, url: str) -> None:
    answer = await send(http, "GET", url)
    if not answer.is_success:
        raise RuntimeFault(f"{url} answered {answer.status_code}")


async def send(
    http: httpx.AsyncClient,
    method: str,
    url: str,
    body: object = None,
    timeout: float | None = PROBE_TIMEOUT,
) -> httpx.Response:
    try:
        return await http.request(method, url, json=body, timeout=timeout)
    except httpx.ConnectError as error:
        raise Unreachable(f"cannot connect to {url}: {error}") from None
    except httpx.HTTPError as error:
        raise RuntimeFault(f"{url}: {str(error) or type(error).__name__}") from None
