"""Reads an answer as it passes, for its token counts and for how it ends, in constant memory.

Generated text cannot be mistaken for a field: inside a JSON string every quote is escaped.
"""

import re

# What runtimes call the counts. Where an answer has several, the later name wins.
_UNITS = {
    "prompt_tokens": "input_tokens",
    "input_tokens": "input_tokens",
    "prompt_eval_count": "input_tokens",
    "predicted_n": "output_tokens",
    "completion_tokens": "output_tokens",
    "output_tokens": "output_tokens",
    "eval_count": "output_tokens",
}
_COUNT = re.compile(rb'"(prompt_n|cache_n|%s)":\s{0,8}(\d{1,15})(?=\D)' % "|".join(_UNITS).encode())
_OVERLAP = 64  # a count may be split between two chunks
_LAST_EVENT = re.compile(
    rb'^data: ?\[DONE\]|"done": ?true|"response\.(?:completed|incomplete)"', re.MULTILINE
)
_FINISH_REASON = re.compile(rb'"finish_reason": ?"')
_ERROR = re.compile(rb'^(?:(?:data: ?)?\{"error"|error: |event: ?error).*', re.MULTILINE)
_USAGE_EVENT = re.compile(rb'^data: .*"choices":\[\].*"usage":.*\n\n', re.MULTILINE)
_LONGEST_EVENT = 1 << 20
_WHOLE_EVENTS = {
    "text/event-stream": re.compile(rb".*\n\r?\n", re.DOTALL),
    "application/x-ndjson": re.compile(rb".*\n", re.DOTALL),
}


class AnswerScanner:
    def __init__(self, content_type: str, *, drop_usage: bool) -> None:
        self._whole_events = _WHOLE_EVENTS.get(content_type.partition(";")[0].strip().lower())
        self.streaming = self._whole_events is not None
        self.complete = False
        """The stream has said that the answer is complete, though counts may follow."""
        self.saw_last_event = False
        self.error: str | None = None
        """What the runtime said, if it broke off the stream with an error of its own."""
        self.partial_event = b""
        """The beginning of an event. It waits for its end, so that an error can take its place."""
        self._drop_usage = drop_usage
        self._counts: dict[str, int] = {}
        self._tail = b""

    def feed(self, chunk: bytes) -> bytes:
        """Returns what should go to the caller now."""
        window = self._tail + chunk
        self._counts.update((name.decode(), int(n)) for name, n in _COUNT.findall(window))
        self._tail = window[-_OVERLAP:]
        if not self._whole_events:
            return chunk

        data = self.partial_event + chunk
        whole = self._whole_events.match(data)
        end = whole.end() if whole else 0
        if len(data) - end > _LONGEST_EVENT:
            end = len(data)
        events, self.partial_event = data[:end], data[end:]
        self._scan(events)
        if self._drop_usage and b'"usage":' in events:
            return _USAGE_EVENT.sub(b"", events)
        return events

    def end(self) -> None:
        """The answer has ended, and its last event may lack a line end."""
        self._scan(self.partial_event)

    def _scan(self, events: bytes) -> None:
        self.saw_last_event = self.saw_last_event or bool(_LAST_EVENT.search(events))
        self.complete = self.complete or self.saw_last_event or bool(_FINISH_REASON.search(events))
        if error := _ERROR.search(events):
            self.error = error[0][:1000].decode(errors="replace")

    def usage(self) -> dict[str, int]:
        counts = self._counts
        if "prompt_n" in counts:  # llama-server's timings, which leave out what was cached
            counts.setdefault("prompt_tokens", counts["prompt_n"] + counts.get("cache_n", 0))
        return {unit: counts[name] for name, unit in _UNITS.items() if name in counts}
