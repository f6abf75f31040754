"""Numbers, times and durations as traces and spreadsheets spell them.

A cell alone may be ambiguous, such as 1,500 or 03/04/2031. A whole column seldom is.
"""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime
from typing import TypeVar

from coordinator.durations import parse_seconds

T = TypeVar("T")

_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,' \u00a0\u202f]*(e[-+]?[0-9]+)?", re.IGNORECASE)
_CLOCK = re.compile(
    r"(.*?)(?:(?:T|,? +)([0-9]{1,2})(:[0-9]{2}(?::[0-9]{2}(?:[.,][0-9]+)?)?)\s*([ap]m)?\s*"
    r"(z|utc|[-+][0-9:]{2,5})?)?",
    re.IGNORECASE,
)
_DATES = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    *(
        spelling.replace("Y", year)
        for spelling in (
            *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
            *("%d %b %Y", "%d-%b-%Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y"),
        )
        for year in "Yy"
    ),
]


class BadCell(ValueError):
    def __init__(self, text: str, fault: str) -> None:
        super().__init__(f"{text[:80]!r} {fault}")
        self.text = text


def numbers(texts: Iterable[str], prefers_point: bool) -> dict[str, float]:
    """With `prefers_point`, 1.500 is one and a half if nothing in the column says otherwise."""
    texts = list(texts)
    readers = [functools.partial(_number, point=".", group=",")]
    if not prefers_point or any("," in text for text in texts):
        readers.append(functools.partial(_number, point=",", group="."))
    return _one_reading(texts, readers, "is not a number", "write it without thousands")


def times(texts: Iterable[str], prefers_point: bool) -> dict[str, float]:
    """Seconds from any origin, or dates with times, which are local unless they say otherwise."""
    texts = list(texts)
    if all(map(_is_number, texts[:1])):
        return numbers(texts, prefers_point)
    readers = [functools.partial(_time, spelling=spelling) for spelling in _DATES]
    fault = "is not a time such as 2031-05-17 09:30:00"
    return _one_reading(texts, readers, fault, "write dates as in 2031-05-17")


def durations(texts: Iterable[str], prefers_point: bool) -> dict[str, float]:
    texts = list(texts)
    values = numbers(filter(_is_number, texts), prefers_point)
    for text in texts:
        try:
            if text not in values:  # Slurm writes days as in 2-04:00:00
                values[text] = parse_seconds(re.sub(r"^([0-9]+)-", r"\1d ", text))
        except ValueError:
            raise BadCell(text, "is not a duration such as 90, 01:30:00 or 2h") from None
    return values


def _is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and not re.fullmatch(r"(\d{1,4}\.){2}(\d\d|\d{4})", text)


def _one_reading(
    texts: Sequence[str], readers: Sequence[Callable[[str], T]], fault: str, cure: str
) -> dict[str, T]:
    readings: list[dict[str, T]] = [{} for _ in readers]
    for reading, read in zip(readings, readers, strict=True):
        with contextlib.suppress(ValueError, OverflowError):
            for text in texts:
                reading[text] = read(text)
    best = max(readings, key=len)
    for text in texts:
        if text not in best:
            raise BadCell(text, fault + (", spelled like those above it" if best else ""))
    for reading in readings:
        if len(reading) == len(best) and reading != best:
            differs = next(text for text in texts if reading[text] != best[text])
            raise BadCell(differs, f"can be read in two ways: {cure}")
    return best


def _number(text: str, point: str, group: str) -> float:
    whole, dot, rest = text.replace("\N{MINUS SIGN}", "-").partition(point)
    if re.fullmatch(rf"[-+]?[1-9][0-9]{{0,2}}([{group}'\s][0-9]{{3}})+", whole):
        whole = re.sub(rf"[{group}'\s]", "", whole)
    if group in whole or not math.isfinite(value := float(whole + "." * len(dot) + rest)):
        raise ValueError(text)
    return value


def _time(text: str, spelling: str) -> float:
    if not (parts := _CLOCK.fullmatch(text)):
        raise ValueError(text)
    day, hour, rest, half, zone = parts.groups("")
    hours = int(hour or 0)
    if half:
        hours = hours % 12 + 12 * (half.lower() == "pm")
    zone = "Z" if zone.isalpha() else zone
    return datetime.fromisoformat(f"{_day(day, spelling)}T{hours:02}{rest}{zone}").timestamp()


@functools.lru_cache(4096)
def _day(text: str, spelling: str) -> str:
    return date(*time.strptime(text, spelling)[:3]).isoformat()
