"""The little of Ollama's API that the agent uses."""

from dataclasses import dataclass
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from coordinator.residency.adapter import REQUEST_TIMEOUT, RuntimeFailure, send

Answer = TypeVar("Answer", bound=BaseModel)


class Entry(BaseModel):
    name: str
    digest: str
    size: int
    remote_host: str | None = None


class Listing(BaseModel):
    models: list[Entry] | None


class Description(BaseModel):
    modelfile: str = ""
    parameters: str = ""
    capabilities: list[str] = ["completion"]


class Version(BaseModel):
    version: str


class AnyObject(BaseModel):
    """Any JSON object."""


@dataclass(frozen=True)
class OllamaApi:
    http: httpx.AsyncClient
    url: str

    async def ask(
        self,
        shape: type[Answer],
        route: str,
        body: object = None,
        timeout: float | None = REQUEST_TIMEOUT,
    ) -> Answer:
        url = f"{self.url}/api/{route}"
        method = "DELETE" if route == "delete" else "POST" if body else "GET"
        answer = await send(self.http, method, url, body, timeout)
        if not answer.is_success:
            raise RuntimeFailure(f"{url} answered {answer.status_code}: {answer.text[:1000]}")
        try:
            return shape.model_validate_json(answer.content or b"{}")
        except ValidationError:
            raise RuntimeFailure(f"{url} does not answer as Ollama does") from None
