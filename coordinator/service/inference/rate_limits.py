"""A provider's rate-limit headers, and when they are worth a call to the database."""

import math
import re
from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

_PAUSE = 0.25
_NUMBER = re.compile(r"\s*(\d{1,15}(?:\.\d{1,9})?)")
# The names of a limit's headers, with {} for limit, remaining or reset, and what it counts.
_LIMITS = {
    "x-ratelimit-{}-requests": "requests",
    "x-ratelimit-{}-tokens": "tokens",
    "anthropic-ratelimit-requests-{}": "requests",
    "anthropic-ratelimit-tokens-{}": "tokens",
    "anthropic-ratelimit-input-tokens-{}": "input",
    "anthropic-ratelimit-output-tokens-{}": "output",
    "ratelimit-{}": "requests",
    "x-ratelimit-{}": "requests",
}
_REMAINING = {names.format("remaining"): names for names in _LIMITS}


class Limit(NamedTuple):
    names: str
    remaining: float
    reset: str
    is_low: bool


class RateLimits:
    def __init__(self) -> None:
        self._reported: dict[str, tuple[float, set[str]]] = {}
        """For each runtime, when it was last reported, and the limits that were low then."""

    def news(self, runtime: str, headers: Mapping[str, str]) -> list[Limit]:
        """The limits that are under half, or were at the last report. Usually there are none."""
        limits = [
            limit
            for header, names in _REMAINING.items()
            if header in headers and (limit := _read(names, headers))
        ]
        reported_at, were_low = self._reported.get(runtime, (-math.inf, set()))
        news = [limit for limit in limits if limit.is_low or limit.names in were_low]
        now = monotonic()
        if not news or (now < reported_at + _PAUSE and all(each.remaining >= 1 for each in news)):
            return []
        self._reported[runtime] = now, {limit.names for limit in news if limit.is_low}
        return news


def in_calls(limits: list[Limit], input_tokens: int, output_tokens: int) -> list[dict[str, Any]]:
    """How many more calls of this size each limit allows."""
    sizes = {"tokens": input_tokens + output_tokens, "input": input_tokens, "output": output_tokens}
    return [
        {"left": each.remaining / max(sizes.get(_LIMITS[each.names], 1), 1), "reset": each.reset}
        for each in limits
    ]


def _read(names: str, headers: Mapping[str, str]) -> Limit | None:
    remaining = _NUMBER.match(headers[names.format("remaining")])
    limit = _NUMBER.match(headers.get(names.format("limit"), ""))
    reset = headers.get(names.format("reset"), "")[:100]
    if not (remaining and reset.isascii() and reset):
        return None
    left = float(remaining[1])
    return Limit(names, left, reset, left < (float(limit[1]) / 2 if limit else 1))
