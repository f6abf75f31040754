"""The TOML file of `coordinator host`. Sizes are left for the database to read."""

import re
from pathlib import Path
from typing import Annotated, Literal

import psutil
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ValidationError,
)

from coordinator.durations import keep_alive_text, parse_seconds
from coordinator.errors import ConfigurationError
from coordinator.model_names import model_key
from coordinator.tomlfile import read_toml

# What hosts do not declare, because it holds for all of them or decides where prompts are sent.
_APPLIED = {
    *("input_price", "output_price", "cached_input_price", "cache_write_price"),
    *("price", "currency", "fallbacks"),
}
_USE_APPLY = "is not a host's to declare: an admin does that with `coordinator apply`"


def _base_url(text: str) -> str:
    url = HttpUrl(text)
    if url.username or url.password or url.query or url.fragment:
        raise ValueError("must have no user, password or query: every client can read it")
    return str(url).rstrip("/").removesuffix("/v1")


def _share_of_memory(size: int | str) -> int | str:
    if share := re.fullmatch(r"\s*(\d{1,3}(?:\.\d+)?)\s*%\s*", str(size)):
        return int(psutil.virtual_memory().total * float(share[1]) / 100)
    return size


def _with_checked_kind(table: object) -> object:
    if isinstance(table, dict) and isinstance(table.get("kind"), str):
        if table["kind"].lower() == "remote":
            raise ValueError(f"a remote runtime {_USE_APPLY}")
        return table | {"kind": table["kind"].lower()}
    return table


def _each_once(models: dict[str, "OllamaModel"]) -> dict[str, "OllamaModel"]:
    first: dict[str, str] = {}
    for name in models:
        if (other := first.setdefault(model_key(name), name)) != name:
            raise ValueError(f"{other!r} and {name!r} are the same name to Ollama")
    return models


Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Size = Annotated[str, BeforeValidator(str)]
KeepAlive = Annotated[str, BeforeValidator(keep_alive_text)]
Url = Annotated[str, AfterValidator(_base_url)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]
UrlPath = Annotated[str, Field(pattern="^/")]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ModelSettings(_Table):
    aliases: list[str] = []
    parallel: int | None = Field(default=None, ge=1, le=100_000)
    priority: int = Field(default=10, gt=-(2**31), lt=2**31)
    keep_alive: KeepAlive | None = None
    load_timeout: Seconds | None = None
    pinned: bool = False
    reserved: bool = False


class OllamaModel(ModelSettings):
    memory: Size | None = None
    options: dict[str, bool | int | float | str | list[str]] = {}


class ManagedModel(ModelSettings):
    memory: Size
    port: int | None = Field(default=None, ge=1, le=65535)
    env: dict[str, Text] = {}


class ProcessModel(ManagedModel):
    command: list[Text] = Field(min_length=1)
    health: UrlPath = "/health"
    runtime_model: str | None = None


class LlamaModel(ManagedModel):
    file: str
    context: int = Field(default=4096, ge=1)
    args: list[Text] = []


class AdvisoryModel(ModelSettings):
    memory: Size
    runtime_model: str | None = None


class _Runtime(_Table):
    parallel: int = Field(default=1, ge=1, le=100_000)


class OllamaSettings(_Runtime):
    kind: Literal["ollama"]
    url: Url = "http://127.0.0.1:11434"
    models: Annotated[dict[str, OllamaModel], AfterValidator(_each_once)] = {}


class ProcessSettings(_Runtime):
    kind: Literal["process"]
    models: dict[str, ProcessModel]


class LlamaSettings(_Runtime):
    kind: Literal["llama-server"]
    program: str = "llama-server"
    models: dict[str, LlamaModel]


class AdvisorySettings(_Runtime):
    kind: Literal["advisory"]
    url: Url | None = None
    health: UrlPath | None = None
    models: dict[str, AdvisoryModel]


RuntimeSettings = OllamaSettings | ProcessSettings | LlamaSettings | AdvisorySettings


class HostSettings(_Table):
    name: str | None = None
    memory: Annotated[Size, AfterValidator(_share_of_memory), AfterValidator(str)]
    max_loaded: int | None = Field(default=None, ge=1, le=100_000)
    max_wait: Seconds = 30
    min_dwell: Seconds | None = None
    anti_thrash: Seconds | None = None
    keep_alive: KeepAlive = "5m"
    load_timeout: Seconds = 300
    address: str = "127.0.0.1"
    lease_ttl: Annotated[Seconds, Field(ge=1)] = 15
    stop_grace: Seconds = 5
    shutdown_grace: Seconds = 30
    runtimes: dict[
        str,
        Annotated[
            RuntimeSettings, Field(discriminator="kind"), BeforeValidator(_with_checked_kind)
        ],
    ] = {}


def read_settings(path: Path) -> HostSettings:
    with path.open("rb") as file:
        tables = read_toml(file, path)
    try:
        return HostSettings.model_validate(tables)
    except ValidationError as error:
        # A misspelt setting is also a missing one, and the spelling is the better clue.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        where = [str(part) for part in first["loc"]]
        if where[0] == "runtimes":
            del where[2:3]  # the kind, which pydantic adds
        problem = {
            "extra_forbidden": f"this {_USE_APPLY}" if where[-1] in _APPLIED else "unknown setting",
            "missing": "this setting is required",
            "union_tag_not_found": "it needs a kind: ollama, llama-server, process or advisory",
            "union_tag_invalid": "its kind must be ollama, llama-server, process or advisory",
        }.get(first["type"], first["msg"].removeprefix("Value error, "))
        raise ConfigurationError(f"{path}: {'.'.join(where)}: {problem}") from None
