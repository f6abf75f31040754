"""A call's body: what the gateway reads in it, and the little that it must change."""

import asyncio
import codecs
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import from_json, to_json

from coordinator.errors import InvalidArgument, TooLarge
from coordinator.records import Placement
from coordinator.service.inference import control, demand
from coordinator.service.inference.apis import COMPLETION_ROUTES, api_of
from coordinator.service.inference.demand import Demand

T = TypeVar("T")

_SETTINGS = (
    *("model", "stream", "stream_options", "keep_alive", "options", "background"),
    *("max_tokens", "max_completion_tokens"),
)
_KEYS = demand.KEYS | set(_SETTINGS)
LARGE_BODY = 256 * 1024
# Parsing stops every stream, for a time that goes by the number of lists, objects and keys.
_MOST_MARKS = 1_000_000


@dataclass(slots=True)
class ModelCall:
    route: str
    body: bytes
    settings: dict[str, Any]
    """Those of its fields that the gateway goes by. The rest is not kept while the call waits."""
    demand: Demand
    verb: control.Verb | None
    """Set if it only loads or unloads the model."""

    @classmethod
    def read(cls, route: str, body: bytes) -> "ModelCall":
        body = body.removeprefix(codecs.BOM_UTF8)
        if len(body) > _MOST_MARKS and sum(map(body.count, b"[{:")) > _MOST_MARKS:
            raise TooLarge(f"the body has over {_MOST_MARKS:,} of the characters [, {{ and :")
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidArgument(f"the body is not JSON: {error}") from None
        # Ollama ignores the case of keys and others do not. In lower case all read what we read.
        if isinstance(fields, dict) and any(_respelled(key) != key for key in fields):
            if sum(_respelled(key) == "model" for key in fields) > 1:
                raise InvalidArgument('the body names its "model" twice')
            fields = {_respelled(key): value for key, value in fields.items()}
            body = to_json(fields)
        if not isinstance(fields, dict) or not isinstance(fields.get("model"), str):
            raise InvalidArgument('the body must be a JSON object with the name of a "model"')
        if route == "/v1/responses" and fields.get("background"):
            raise InvalidArgument(
                'a call with "background" cannot be metered, as it runs on after its answer: '
                'leave that out, or use "stream"'
            )
        settings = {key: fields[key] for key in _SETTINGS if key in fields}
        return cls(route, body, settings, Demand.of(route, fields), control.verb_of(route, fields))

    @property
    def model(self) -> str:
        return str(self.settings["model"])

    @property
    def keep_alive(self) -> Any:
        return self.settings.get("keep_alive") if api_of(self.route) == "ollama" else None

    @property
    def streams(self) -> bool:
        """Some runtimes take 1 or "true" for true."""
        stream = self.settings.get("stream")
        return self.route in ("/api/chat", "/api/generate") if stream is None else bool(stream)

    @property
    def hides_usage(self) -> bool:
        """It is a stream that carries token counts only if asked, and the caller has not asked."""
        return self._may_ask_usage and not any(
            value for key, value in self._stream_options.items() if _is_include_usage(key)
        )

    def changes_for(self, placement: Placement) -> dict[str, Any]:
        """The fields to set in the body for this runtime."""
        given = self.settings
        wanted: dict[str, Any] = {"model": placement.runtime_model}
        if api_of(self.route) != "ollama":
            wanted["model"] = placement.get("v1_model") or placement.runtime_model
        elif (hosts := placement.get("options")) and type(
            own := given.get("options") or {}
        ) is dict:
            wanted["options"] = hosts | {k: value for k, value in own.items() if value is not None}
        if placement.kind == "ollama":
            # The database decides when a model expires, and Ollama would go by the last call.
            if self.keep_alive is not None:
                wanted["keep_alive"] = -1
            # Ollama would ignore the newer name, and run past what the call was admitted for.
            if self.route == "/v1/chat/completions" and given.get("max_tokens") is None:
                wanted["max_tokens"] = self.demand.bound and given["max_completion_tokens"]
        changes = {key: value for key, value in wanted.items() if given.get(key) != value}
        if self._may_ask_usage:
            options = self._stream_options
            others = {key: value for key, value in options.items() if not _is_include_usage(key)}
            if options.get("include_usage") is not True or len(others) + 1 < len(options):
                changes["stream_options"] = others | {"include_usage": True}
        return changes

    def body_with(self, changes: dict[str, Any]) -> bytes:
        if not changes:
            return self.body
        if changes.keys() & self.settings.keys():
            return to_json(from_json(self.body) | changes)
        return b"%s,%s" % (self.body.rstrip()[:-1], to_json(changes)[1:])

    @property
    def _may_ask_usage(self) -> bool:
        return self.route in COMPLETION_ROUTES and self.streams

    @property
    def _stream_options(self) -> dict[str, Any]:
        return given if isinstance(given := self.settings.get("stream_options"), dict) else {}


async def without_blocking(body: bytes, work: Callable[..., T], *arguments: Any) -> T:
    """Work on a large body goes to a thread, so that others' streams keep flowing."""
    return await asyncio.to_thread(work, *arguments) if len(body) > LARGE_BODY else work(*arguments)


def _respelled(key: str) -> str:
    return folded if (folded := key.casefold()) in _KEYS else key


def _is_include_usage(key: str) -> bool:
    return key.casefold() == "include_usage"
