"""A Retry-After, however a program has it, as the text that the database reads.

sql/gates/rates/retry_after.sql turns that text into a time, by the database's clock.
This module knows the same forms, because only the caller's process can log one that will
not be obeyed.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, Protocol, runtime_checkable

log = logging.getLogger("coordinator")


@runtime_checkable
class _Headers(Protocol):
    def items(self) -> Iterable[tuple[Any, Any]]: ...


_Value = str | bytes | float | timedelta | datetime
RetryAfter = _Value | Sequence[_Value] | _Headers | None
"""A Retry-After header as it came, a duration, a time, a list of these, or an answer's headers."""

# The first that an answer has counts. Each with the unit of its plain numbers.
_HEADERS = {
    "retry-after-ms": "ms",
    "x-ms-retry-after-ms": "ms",
    "retry-after": "",
    "ratelimit-reset": "",
    "x-ratelimit-reset": "",
}
_LONGEST = 1000
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
_ZONE = r"(?: ?(?:z|gmt|utc?|[ecmp][sd]t|[-+](?:0\d|1[0-4])(?::?[0-5]\d)?))?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun|(?:mon|tues|wednes|thurs|fri|satur|sun)day)"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])"
_UNIT = r"(?:milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|h|days?|d)"
_ONE = "|".join(
    (
        rf"(?:{_WEEKDAY},? )?{_DAY}[ -]{_MONTH}[ -](?:\d\d){{1,2}} {_CLOCK}{_ZONE}",
        rf"[a-z]{{3}} {_MONTH} {_DAY} {_CLOCK} \d{{4}}",
        rf"\d{{4}}-(?:0[1-9]|1[0-2])-(?=\d\d){_DAY}[t ]{_CLOCK}{_ZONE}",
        rf"(?:{_NUMBER} ?{_UNIT} ?)+",
        rf"{_NUMBER}(?:e[-+]?\d\d?)?",
    )
)
_READABLE = re.compile(rf"(?!.*\d,0\d)(?>{_ONE})(?: ?, ?(?>{_ONE}))*", re.ASCII | re.IGNORECASE)


def retry_after_text(value: RetryAfter) -> str | None:
    """None if there is no value, or if it cannot be read, which is logged."""
    text = " ".join(_as_text(value).split()).strip(' "')
    if len(text) <= _LONGEST and _READABLE.fullmatch(text):
        return text
    if text:
        log.warning("Retry-After %r is neither a duration nor a time, and was left out", text[:100])
    return None


def _as_text(value: object) -> str:
    match value:
        case None:
            return ""
        case bytes() | bytearray():
            return value.decode("latin-1")
        case timedelta():
            return str(max(value.total_seconds(), 0))
        case datetime():
            return value.astimezone().isoformat()
        case int() | float() if value < 0:  # a time that has passed, less the time now
            return "0"
        case list() | tuple():
            return ", ".join(filter(None, map(_as_text, value)))
        case _Headers():
            return _from_headers(value)
    return str(value)


def _from_headers(headers: _Headers) -> str:
    given = [(_as_text(name).lower(), _as_text(value)) for name, value in headers.items()]
    for wanted, unit in _HEADERS.items():
        if text := ", ".join(value for name, value in given if name == wanted and value):
            return re.sub(r"(?<=\d)(?=\s*(,|$))", unit, text)
    return ""
