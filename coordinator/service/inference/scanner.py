"""Reads an answer as it passes, for what it uses and for how it ends, in bounded memory."""

import codecs
import re
from typing import Any

from pydantic_core import from_json, to_json

from coordinator.service.inference.tally import Tally, text_size

_EVENT_ENDS = {
    "text/event-stream": re.compile(rb"\n\r?\n|\r\r"),
    "application/x-ndjson": re.compile(rb"\n"),
}
_ONLY_AN_ERROR = re.compile(rb'\s*\{\s*"error"')
_LONGEST_EVENT = 32 << 20  # the last event of a Responses stream repeats all of it, with images
_ENDS_KEPT = 128 << 10
_LAST_TYPES = ("response.completed", "response.incomplete", "response.failed", "message_stop")
_PAUSE_TYPES = ("response.output_text.done", "response.output_item.done", "content_block_stop")


class Scanner:
    """For an answer that is one JSON document. Of a large one it reads only the two ends."""

    streaming = False

    def __init__(self) -> None:
        self.tally = Tally()
        self.ended = False
        """The runtime has said its last word."""
        self.complete = False
        """The answer is whole, though counts may follow."""
        self.awaits_counts = False
        """The text has stopped, and probably only the counts are to come."""
        self.error: Any = None
        """What the runtime said, if it broke off with an error of its own."""
        self.failure: Any = None
        """What it said, if it ended in good order and called the answer failed."""
        self._buffer = bytearray()
        self._size = 0

    def feed(self, chunk: bytes) -> bytes:
        """Returns what should go to the caller now."""
        if not self._size and _ONLY_AN_ERROR.match(chunk):  # some providers send one with 200
            self.error = _parsed(chunk).get("error")
        self._size += len(chunk)
        self._buffer += chunk
        del self._buffer[_ENDS_KEPT:-_ENDS_KEPT]
        self.awaits_counts = True
        return chunk

    def end(self) -> bytes:
        """There is no more. Returns what has been held back."""
        self.ended = self.complete = True
        kept = bytes(self._buffer).removeprefix(codecs.BOM_UTF8)
        whole = _parsed(kept) if self._size == len(self._buffer) else {}
        answer = whole or _parsed(kept[:_ENDS_KEPT], partial=True) | _last_counts(kept)
        if answer.get("status") == "failed":
            self.failure = answer.get("error") or "failed"
        others = []
        if "timings" in answer and isinstance(choices := answer.get("choices"), list):
            answer["choices"], others = choices[:1], choices[1:]  # llama-server counts the first
        size = 0 if self.error else text_size(answer)
        if not whole:
            size = size * max(self._size // _ENDS_KEPT, 1) or self._size
        self.tally.size += size
        self.tally.add_counts(answer, final=True)
        self.tally.size += text_size(others)
        return b""


class StreamScanner(Scanner):
    """An event waits for its end, so that an error can take its place."""

    streaming = True

    def __init__(self, ends: re.Pattern[bytes], hide_usage: bool, guesses_first: bool) -> None:
        super().__init__()
        self._ends = ends
        self._has_fields = ends is _EVENT_ENDS["text/event-stream"]
        self._hide_usage = hide_usage
        self._guesses_first = guesses_first
        self._finished = self._finished_when_counted = 0

    def feed(self, chunk: bytes) -> bytes:
        buffer, start, events = self._buffer, 0, []
        searched = max(len(buffer) - 2, 0)
        buffer += chunk
        for end in [match.end() for match in self._ends.finditer(buffer, searched)]:
            events.append(self._scan(bytes(buffer[start:end])))
            start = end
        if len(buffer) - start > _LONGEST_EVENT:
            events.append(bytes(buffer[start:]))
            start = len(buffer)
        del buffer[:start]
        return b"".join(events)

    def end(self) -> bytes:
        """The last event may lack a line end."""
        return self._scan(bytes(self._buffer)) if self._buffer else b""

    def _scan(self, raw: bytes) -> bytes:
        """Returns the event as the caller should get it."""
        data = self._data_of(raw) if self._has_fields else raw
        if not (event := _parsed(data)):
            if data.strip() == b"[DONE]":
                self.ended = self.complete = True
            return raw
        kind = event.get("type")
        if event.get("error") or kind == "error":
            self.error = event.get("error") or event
        if isinstance(kind, str) and "choices" not in event:
            self._read_typed(kind, event)
            return raw
        self._read_chunk(event)
        if not (self._hide_usage and event.get("usage")):
            return raw
        del event["usage"]
        return b"data: %s\n\n" % to_json(event) if event.get("choices") or self.error else b""

    def _data_of(self, raw: bytes) -> bytes:
        data = []
        for line in raw.removeprefix(codecs.BOM_UTF8).splitlines():
            name, _, value = line.partition(b":")
            if name == b"data":
                data.append(value)
            elif name == b"error" or (name == b"event" and value.strip() == b"error"):
                self.error = raw[:1000].decode(errors="replace").strip()
        return b"\n".join(data)

    def _read_chunk(self, event: dict[str, Any]) -> None:
        """An event of OpenAI's completions, or of Ollama's own routes."""
        choices = event.get("choices")
        self._add_text(text_size(choices or event))
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and choice.get("finish_reason"):
                self._finished += 1
                self.complete = self.awaits_counts = True
        if done := event.get("done") is True:
            self.ended = self.complete = True
        if event.get("usage") and "timings" in event:  # llama-server counts each choice apart
            if self._finished > self._finished_when_counted > 0:
                self.tally.next_answer()
            self._finished_when_counted = self._finished
        if done or event.get("usage") or "timings" in event:
            self.tally.add_counts(event, final=self.complete)

    def _read_typed(self, kind: str, event: dict[str, Any]) -> None:
        """An event of OpenAI's Responses, or of Anthropic's messages."""
        if kind == "message_start":
            if not self._guesses_first:
                self.tally.add_counts(event.get("message"), final=False)
                self.tally.forget_output()
        elif kind == "message_delta":
            self.awaits_counts = True
            self.tally.add_counts(event, final=True)
        elif kind.endswith("delta") and not kind.endswith("audio.delta"):
            self._add_text(text_size(event.get("delta")))
        elif kind in _PAUSE_TYPES:
            self.awaits_counts = True
        elif kind in _LAST_TYPES:
            self.ended = self.complete = True
            self.tally.add_counts(response := event.get("response"), final=True)
            if kind == "response.failed":
                self.error = None
                self.failure = (isinstance(response, dict) and response.get("error")) or kind

    def _add_text(self, size: int) -> None:
        if size:
            self.tally.add_text(size)
            self.awaits_counts = False


def scanner_for(content_type: str, *, hide_usage: bool, kind: str) -> Scanner:
    ends = _EVENT_ENDS.get(content_type.partition(";")[0].strip().lower())
    # In message_start Ollama only guesses at the prompt, and leaves out its template.
    return StreamScanner(ends, hide_usage, guesses_first=kind == "ollama") if ends else Scanner()


def _parsed(data: bytes, *, partial: bool = False) -> dict[str, Any]:
    try:
        value = from_json(data, allow_partial=partial)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _last_counts(end: bytes) -> dict[str, Any]:
    """What follows a key is the rest of an object only if that key is the document's own."""
    for key in (b'"usage"', b'"prompt_eval_count"'):
        if (at := end.rfind(key)) > 0 and (fields := _parsed(b"{" + end[at:])):
            return fields
    return {}
