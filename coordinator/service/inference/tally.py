"""What an answer has used so far: the runtime's own counts, and the text that has passed.

Counts are read only where a protocol has them, since a caller or a model can put the same names
into a tool's arguments, a schema or echoed metadata.
"""

from typing import Any, NamedTuple

from pydantic_core import to_json

from coordinator.service.inference.demand import size_of

_OLLAMA_COUNTS = {"prompt_eval_count": "prompt_tokens", "eval_count": "completion_tokens"}
# The fields that hold generated text, or lead to it.
_TEXT_KEYS = frozenset(
    (
        *("choices", "delta", "message", "output", "content", "text", "response", "refusal"),
        *("reasoning", "reasoning_content", "thinking", "summary", "audio", "transcript"),
        *("tool_calls", "function", "function_call", "name", "partial_json"),
    )
)
_ARGUMENT_KEYS = ("arguments", "input")
_LONGEST_TOKEN = 16
BYTES_PER_TOKEN = 4


class Text(NamedTuple):
    size: int = 0
    pieces: int = 0
    """The number of its tokens, if the runtime sends one in each event."""


class Tally:
    def __init__(self) -> None:
        self.size = self.pieces = 0
        self._counted = Text()
        self._given: dict[str, int] = {}
        self._earlier: dict[str, int] = {}

    @property
    def text(self) -> Text:
        return Text(self.size, self.pieces)

    @property
    def uncounted(self) -> Text:
        """What came after the runtime last counted its output."""
        return Text(self.size - self._counted.size, self.pieces - self._counted.pieces)

    def add_text(self, size: int) -> None:
        self.size += size
        self.pieces += 1 if size <= _LONGEST_TOKEN else size // BYTES_PER_TOKEN

    def add_counts(self, holder: Any, *, final: bool) -> None:
        """Reads the object that has `usage`. A zero is a placeholder, unless it is `final`."""
        given = _counts_in(holder) if isinstance(holder, dict) else {}
        if not any(given.values()):
            return
        for name, count in given.items():
            if count or (final and name not in self._given):
                self._given[name] = count
        if given.get("completion_tokens") or given.get("output_tokens"):
            self._counted = self.text

    def forget_output(self) -> None:
        self._given.pop("output_tokens", None)

    def next_answer(self) -> None:
        """Further counts add to those so far, and do not replace them."""
        self._earlier, self._given = self.counts(), {}

    def counts(self) -> dict[str, int]:
        """The runtime's own, as `release` takes them. What it has not given is left out."""
        get = self._given.get
        read, written = get("cache_read_input_tokens"), get("cache_creation_input_tokens")
        prompt, total = get("prompt_tokens"), get("total_tokens")
        output = get("completion_tokens", get("output_tokens"))
        if prompt is None and (get("input_tokens") is not None or read or written):
            prompt = get("input_tokens", 0) + (read or 0) + (written or 0)  # Anthropic's are apart
        elif prompt is None and output is None:
            prompt = total  # rerank
        elif prompt and total and output is not None:
            output = max(output, total - prompt)  # some have reasoning only in the total
        cached = read or get("cached_tokens") or get("prompt_cache_hit_tokens") or 0
        cached = min(cached, prompt or 0)
        written = min(written or get("cache_write_tokens") or 0, (prompt or 0) - cached)
        counts = {
            "input_tokens": prompt,
            "output_tokens": output,
            "cached_input_tokens": cached or None,
            "cache_write_tokens": written or None,
        }
        return self._earlier | {
            unit: count + self._earlier.get(unit, 0)
            for unit, count in counts.items()
            if count is not None
        }


def text_size(part: Any) -> int:
    """The bytes of generated text in an answer, an event or a part of either."""
    if type(part) is str:
        return size_of(part)
    size = 0
    if type(part) is list:
        for each in part:
            size += text_size(each)
    elif type(part) is dict:
        for key, value in part.items():
            if key in _TEXT_KEYS:
                size += text_size(value)
            elif key in _ARGUMENT_KEYS and value:
                size += size_of(value) if type(value) is str else len(to_json(value))
    return size


def _counts_in(holder: dict[str, Any]) -> dict[str, int]:
    counts = {name: holder[key] for key, name in _OLLAMA_COUNTS.items() if key in holder}
    if timings := _numbers(holder.get("timings")):  # llama-server's, whose prompt_n omits the cache
        counts["cached_tokens"] = cached = timings.get("cache_n", 0)
        counts["prompt_tokens"] = timings["prompt_n"] + cached if "prompt_n" in timings else None
        counts["completion_tokens"] = timings.get("predicted_n")
    if isinstance(usage := holder.get("usage"), dict):
        details = _numbers(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
        counts |= {k: details[k] for k in ("cached_tokens", "cache_write_tokens") if k in details}
        counts |= _numbers(usage)
    return _numbers(counts)


def _numbers(fields: Any) -> dict[str, int]:
    items = fields.items() if isinstance(fields, dict) else ()
    return {name: int(n) for name, n in items if type(n) in (int, float) and 0 <= n < 2**31}
