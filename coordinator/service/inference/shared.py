"""What all the calls through one server share."""

import functools
from dataclasses import dataclass, field

import aiohttp

from coordinator import AsyncCoordinator
from coordinator.service.auth import Principal, authenticate
from coordinator.service.backend import Backend
from coordinator.service.inference.calibration import Calibration
from coordinator.service.inference.rate_limits import RateLimits
from coordinator.service.inference.upstream import runtime_session


@dataclass
class Shared:
    backend: Backend
    coordinator: AsyncCoordinator
    """Connects at the first call. It renews all leases and waits for all tickets at once."""
    calibration: Calibration = field(default_factory=Calibration)
    rate_limits: RateLimits = field(default_factory=RateLimits)

    @functools.cached_property
    def session(self) -> aiohttp.ClientSession:
        return runtime_session()

    async def authenticate(self, secret: str) -> Principal:
        return await authenticate(self.backend, secret, frozenset({"client", "operator"}))
