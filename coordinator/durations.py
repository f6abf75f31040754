"""Durations and numbers as people type them and read them. So does sql/base/durations.sql."""

import re
from datetime import timedelta

_DAY = 86400
_MONTH, _YEAR = 30 * _DAY, 365.25 * _DAY  # as PostgreSQL counts them
_UNITS = {
    unit: seconds
    for units, seconds in [
        ("us microsecond microseconds", 0.000001),
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", _DAY),
        ("w week weeks", 7 * _DAY),
        ("mon mons month months", _MONTH),
        ("y yr yrs year years", _YEAR),
    ]
    for unit in units.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER}) ?([a-z]+)(?:, ?| )?")
_ISO = re.compile(r"p((?:[0-9.]+[ymwd])*)(?:t((?:[0-9.]+[hms])+))?")
_CLOCK = re.compile(r"(^| )([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)$")
_MAX_CHARACTERS = 100
_LONGEST = 36_500 * _DAY


def check_decimal_point(text: str) -> str:
    """Refuse text that starts with a number like 1.500: in much of the world, fifteen hundred."""
    if found := re.match(r"\s*([1-9][0-9]{0,2}\.[0-9]{3})(?![0-9])", text):
        number = found[1]
        fraction = f"{float(number):g}" if number.endswith("0") else number + "0"
        raise ValueError(
            f"{text!r} is ambiguous: write {number.replace('.', '')}, or for a fraction {fraction}"
        )
    return text


def parse_seconds(value: object) -> float:
    """Seconds, from 90, 1.5s, 250ms, 1h30m, 2 days, 01:30:00 or PT90M. Raises ValueError."""
    text = f"{value:.9f}" if isinstance(value, float) else str(value)
    spelled = " ".join(check_decimal_point(text).lower().split())
    if len(spelled) > _MAX_CHARACTERS:
        raise ValueError(f"a duration has at most {_MAX_CHARACTERS} characters")
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    elif iso := _ISO.fullmatch(spelled):
        spelled = iso[1].replace("m", "mon") + (iso[2] or "")
    spelled = _CLOCK.sub(r"\1\2h\3m\4s", spelled)
    terms = _TERM.findall(spelled)
    counts = {_UNITS[unit]: float(count) for count, unit in terms if unit in _UNITS}
    whole = all(count.is_integer() for unit, count in counts.items() if unit >= _MONTH)
    if not (terms and whole and len(counts) == len(terms)) or _TERM.sub("", spelled):
        raise ValueError(f"{value!r} is not a duration such as 30, 500ms, 10m or 1h30m")
    years, months = divmod(counts.pop(_MONTH, 0), 12)
    seconds = years * _YEAR + months * _MONTH + sum(unit * count for unit, count in counts.items())
    if seconds > _LONGEST:
        raise ValueError(f"{value!r} is over 100 years of 365 days")
    return float(seconds)


def keep_alive_text(value: object) -> str:
    """A keep-alive in seconds. The database reads Ollama's spellings, which have no days."""
    text = str(value).strip()
    return text if text.startswith("-") else f"{parse_seconds(value):.6f}"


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
