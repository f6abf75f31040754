"""Durations as people type them and read them."""

import re
from datetime import timedelta

_UNITS = {
    unit: seconds
    for units, seconds in [
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for unit in units.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_MAX_CHARACTERS = 100
_LONGEST = timedelta(days=36_500).total_seconds()


def parse_seconds(text: object) -> float:
    """Seconds, from 90, 1.5s, 250ms, 10m or 1h30m. Raises ValueError."""
    spelled = str(text).strip().lower()
    if len(spelled) > _MAX_CHARACTERS:
        raise ValueError(f"a duration has at most {_MAX_CHARACTERS} characters")
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    term = rf"({_NUMBER})\s*([a-z]+)\s*"
    terms = re.findall(term, spelled)
    if not terms or re.sub(term, "", spelled) or any(unit not in _UNITS for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration such as 30, 500ms, 10m or 1h30m")
    seconds = float(sum(float(count) * _UNITS[unit] for count, unit in terms))
    if seconds > _LONGEST:
        raise ValueError(f"{text!r} is over 100 years")
    return seconds


def duration(value: timedelta | float) -> str:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if seconds < 0:
        return "-" + duration(-seconds)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms" if seconds else "0s"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = [(days, "d"), (hours, "h"), (minutes, "m"), (seconds, "s")]
    largest = next(place for place, (count, _) in enumerate(parts) if count)
    return "".join(f"{count}{unit}" for count, unit in parts[largest : largest + 2] if count)
