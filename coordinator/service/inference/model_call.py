"""A call's body: what the gateway reads in it, and the little that it must change."""

import codecs
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json, to_json

from coordinator.errors import InvalidArgument
from coordinator.records import Placement
from coordinator.service.inference.apis import COMPLETION_ROUTES, api_of


@dataclass(slots=True)
class ModelCall:
    route: str
    body: bytes
    model: str
    keep_alive: Any
    lacks_usage: bool
    """It is a stream that carries token counts only if asked, and the caller has not asked."""

    @classmethod
    def read(cls, route: str, body: bytes) -> "ModelCall":
        body = body.removeprefix(codecs.BOM_UTF8)
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise InvalidArgument(f"the body is not JSON: {error}") from None
        if not isinstance(fields, dict) or not isinstance(model := fields.get("model"), str):
            raise InvalidArgument('the body must be a JSON object with the name of a "model"')
        # Ollama ignores the case of keys, and would run another model than the one that is leased.
        if sum(key.lower() == "model" for key in fields) > 1:
            raise InvalidArgument('the body names its "model" twice')
        return cls(
            route,
            body,
            model,
            fields.get("keep_alive") if api_of(route) == "ollama" else None,
            route in COMPLETION_ROUTES
            and fields.get("stream") is True
            and fields.get("stream_options") is None,
        )

    def adds_usage(self, placement: Placement) -> bool:
        """Whether the gateway asks for the counts, and keeps them to itself."""
        return self.lacks_usage and placement.kind == "ollama"

    def body_for(self, placement: Placement) -> bytes:
        changes: dict[str, Any] = {}
        if placement.runtime_model != self.model:
            changes["model"] = placement.runtime_model
        if self.adds_usage(placement):
            changes["stream_options"] = {"include_usage": True}
        # The database decides when a model expires, and Ollama would go by the last call instead.
        if self.keep_alive is not None and placement.kind == "ollama":
            changes["keep_alive"] = -1
        return to_json(from_json(self.body) | changes) if changes else self.body
