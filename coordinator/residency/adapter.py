"""What the agent needs of a runtime, and the advisory runtime, which needs the least."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import httpx

from coordinator.db.operations import Row
from coordinator.db.waiting import Flag
from coordinator.residency.config import (
    AdvisorySettings,
    HostSettings,
    ModelSettings,
    RuntimeSettings,
)

REQUEST_TIMEOUT = 5.0


class RuntimeFailure(Exception):
    """A runtime did not do as it was asked."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Unreachable(RuntimeFailure):
    """Nothing listens at the runtime's address."""


class HostLease:
    """Until when this agent surely holds its host, on the monotonic clock."""

    def __init__(self) -> None:
        self.deadline = 0.0
        self._extended = Flag()

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self.deadline

    def extend(self, deadline: float) -> None:
        self.deadline = deadline
        self._extended.set()

    async def wait_until_held(self) -> None:
        """Await this before each change to a runtime: the host may be a successor's by now."""
        while not self.is_held:
            self._extended.clear()
            await self._extended.await_set()


@dataclass(frozen=True)
class AgentContext:
    """What the agent shares with all its adapters."""

    host_name: str
    host: HostSettings
    http: httpx.AsyncClient
    lease: HostLease


class Adapter(ABC):
    control: ClassVar[str]
    """How it frees memory: "full" stops a process, "keep-alive" asks, and "advisory" cannot."""

    def __init__(self, name: str, settings: RuntimeSettings, context: AgentContext) -> None:
        self.name = name
        self.settings = settings
        self.changed = Flag()
        """Set by the adapter to have `loaded_models` called without delay."""
        self._host, self._http, self._lease = context.host, context.http, context.lease

    @abstractmethod
    def declarations(self) -> list[Row] | None:
        """Its models, as `sync_model_host` takes them. None until they are known."""

    @abstractmethod
    def settings_of(self, model: str) -> ModelSettings: ...

    @abstractmethod
    async def loaded_models(self) -> Collection[str]:
        """The models that it has in memory now. Raises RuntimeFailure if it does not answer."""

    @abstractmethod
    async def load(self, model: str) -> None:
        """Return once the model is ready."""

    @abstractmethod
    async def unload(self, model: str) -> None:
        """Return once the model's memory is seen to be free."""

    async def check(self, model: str) -> bool:
        """Whether a model is still usable after a call failed. If not, its memory is free."""
        return model in await self.loaded_models()

    def exit_error(self, model: str) -> RuntimeFailure | None:
        """How the model's process ended, if that is known."""
        return None

    def on_lease_extended(self) -> None:  # noqa: B027
        """The host's lease has been extended."""

    async def close(self) -> None:  # noqa: B027
        """Stop whatever must not outlive the agent."""

    def _declare(
        self, model: str, memory: int | str, url: str | None, names: dict[str, str]
    ) -> Row:
        """`names` maps what a request may say to what the runtime is told."""
        settings = self.settings_of(model)
        return {
            "name": model,
            "memory": memory,
            "url": url,
            "names": {**names, **dict.fromkeys(settings.aliases, names[model])},
            "parallel": settings.parallel or self.settings.parallel,
            "priority": settings.priority,
            "keep_alive": settings.keep_alive or self._host.keep_alive,
            "pinned": settings.pinned,
            "reserved": settings.reserved,
        }


class Advisory(Adapter):
    """Memory that somebody else controls. It is counted for as long as its server is up."""

    control = "advisory"
    settings: AdvisorySettings

    def declarations(self) -> list[Row]:
        url = self.settings.url
        return [
            self._declare(name, model.memory, url, {name: model.runtime_model or name})
            for name, model in self.settings.models.items()
        ]

    def settings_of(self, model: str) -> ModelSettings:
        return self.settings.models.get(model) or ModelSettings()

    async def loaded_models(self) -> Collection[str]:
        if self.settings.url and self.settings.health:
            await check_health(self._http, self.settings.url + self.settings.health)
        return self.settings.models

    async def load(self, model: str) -> None:
        await self.loaded_models()

    async def unload(self, model: str) -> None:
        """Not ours to free."""


async def check_health(http: httpx.AsyncClient, url: str) -> None:
    answer = await send(http, "GET", url)
    if not answer.is_success:
        raise RuntimeFailure(f"{url} answered {answer.status_code}")


async def send(
    http: httpx.AsyncClient,
    method: str,
    url: str,
    body: object = None,
    timeout: float | None = REQUEST_TIMEOUT,
) -> httpx.Response:
    try:
        return await http.request(method, url, json=body, timeout=timeout)
    except httpx.ConnectError as error:
        raise Unreachable(f"cannot connect to {url}: {error}") from None
    except httpx.HTTPError as error:
        raise RuntimeFailure(f"{url}: {str(error) or type(error).__name__}") from None
