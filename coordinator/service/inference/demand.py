"""How much a call asks of a model, from its fields: the size of its prompt, and its bound."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

_PROMPT_KEYS = (
    *("messages", "prompt", "input", "system", "instructions", "suffix", "template", "context"),
    *("query", "documents", "texts"),
)
_SCHEMA_KEYS = ("tools", "functions")
# They bring in a prompt that the provider has stored.
_REFERENCE_KEYS = ("previous_response_id", "conversation")
_COPY_KEYS = ("n", "best_of", "n_cmpl")
# For each route that generates: the bounds that all runtimes keep, and those that only some do.
_BOUND_KEYS = {
    "/v1/chat/completions": (("max_tokens", "max_completion_tokens"), ("n_predict",)),
    "/v1/completions": (("max_tokens",), ("max_completion_tokens", "n_predict")),
    "/v1/responses": (("max_output_tokens",), ("n_predict",)),
    "/v1/messages": (("max_tokens",), ()),
    "/api/chat": (("num_predict",), ()),
    "/api/generate": (("num_predict",), ()),
}
KEYS = frozenset(
    (*_PROMPT_KEYS, *_SCHEMA_KEYS, *_REFERENCE_KEYS, *_COPY_KEYS, "images", "options")
) | {"max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"}

_MEDIA_TYPES = (
    *("image", "image_url", "input_image", "input_audio", "audio_url", "input_video", "video_url"),
    *("file", "input_file", "base64", "image_generation_call", "computer_screenshot"),
)
_MEDIA_LISTS = ("images", "multimodal_data")
_NOT_TEXT = frozenset({"type", "signature", "encrypted_content", "cache_control", "data"})
_BYTES_AROUND_A_MESSAGE = 12
_LARGEST_BOUND = 1_000_000  # a higher one is a way to say "no limit"


@dataclass(slots=True)
class Demand:
    text_bytes: int = 0
    token_ids: int = 0
    """The length of a prompt that is given as tokens."""
    media: int = 0
    """How many images, sounds and files it has."""
    refers: bool = False
    """A part of the prompt is not in the body."""
    answers: int = 0
    """How many it asks for. Embeddings and rerank generate none."""
    bound: int | None = None
    """The most tokens in each answer, on any runtime."""
    llama_bound: int | None = None
    """The same on llama-server, which keeps more kinds of bound."""

    @classmethod
    def of(cls, route: str, fields: dict[str, Any]) -> "Demand":
        demand = cls(refers=any(map(fields.get, _REFERENCE_KEYS)))
        demand._measure([{key: fields[key] for key in (*_PROMPT_KEYS, "images") if key in fields}])
        for key in _SCHEMA_KEYS:
            if schemas := fields.get(key):
                demand.text_bytes += len(to_json(schemas))
        if route in _BOUND_KEYS:
            demand._read_bounds(route, fields)
        return demand

    def _measure(self, parts: list[Any]) -> None:
        while parts:
            part = parts.pop()
            if type(part) is str:
                self.text_bytes += size_of(part)
            elif type(part) is list:
                if part and type(part[0]) is int:
                    self.token_ids += len(part)
                else:
                    parts += part
            elif type(part) is dict:
                if part.get("type") in _MEDIA_TYPES:
                    self.media += 1
                    continue
                self.text_bytes += _BYTES_AROUND_A_MESSAGE * ("role" in part)
                for key, value in part.items():
                    if key.lower() in _MEDIA_LISTS and type(value) is list:
                        self.media += len(value)
                    elif key not in _NOT_TEXT or (key == "data" and part.get("type") == "text"):
                        parts.append(value)

    def _read_bounds(self, route: str, fields: dict[str, Any]) -> None:
        self.answers = 1
        if route.startswith("/api"):
            fields = options if isinstance(options := fields.get("options"), dict) else {}
        elif route.endswith("/completions"):
            self.answers = max(_count(fields.get(key)) or 1 for key in _COPY_KEYS)
            prompts = fields.get("prompt")
            if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
                self.answers *= len(prompts)
        everywhere, somewhere = _BOUND_KEYS[route]
        given = {k: _count(fields[k]) for k in everywhere + somewhere if fields.get(k) is not None}
        # Runtimes differ in which of several wins, so the loosest counts.
        if given and all(given.values()):
            self.llama_bound = max(given.values())
            self.bound = self.llama_bound if given.keys() & everywhere else None


def size_of(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _count(value: Any) -> int:
    """0 unless it is a usable number."""
    return int(value) if type(value) in (int, float) and 1 <= value <= _LARGEST_BOUND else 0
