"""JSON and text that PostgreSQL is sure to accept, so that one value cannot fail a batch."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from coordinator.errors import InvalidArgument, TooLarge

MAX_BYTES = 1 << 20

_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")
_STRING_OR_LARGE_FLOAT = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?[\d.]++e\+\d++)')
# What json makes of a key that is not text.
_CONVERTED_KEY = re.compile(r'"(?:-?\d[-+.\de]*+|true|false|null)": ')


class Json(str):
    """Text that is already JSON."""

    __slots__ = ()


def _raise_not_json(value: object) -> NoReturn:
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


# Spaced as PostgreSQL prints jsonb, so that both sides measure the same size.
_dump = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, default=_raise_not_json
).encode


def encode(value: Any, what: str, limit: int | None = MAX_BYTES) -> Json:
    """Return `value` as JSON, or raise an error that calls it `what` and names the bad part."""
    try:
        text = _dump(value)
        if "e+" in text and (limit is None or len(text) <= limit):
            text = _STRING_OR_LARGE_FLOAT.sub(_without_exponent, text)
        size = len(text) if text.isascii() else len(text.encode())
        if "\\u0000" in text and _ESCAPED_NUL.search(text):
            raise ValueError
        if _CONVERTED_KEY.search(text) and _bad_part(value, only_keys=True):
            raise ValueError
    except (TypeError, ValueError) as error:
        path, reason = _bad_part(value) or ("", str(error))
        where = f"{path[1:]:.200}: " if path else ""
        raise InvalidArgument(f"{what} cannot be stored as JSON: {where}{reason}") from None
    except RecursionError:
        raise InvalidArgument(
            f"{what} cannot be stored as JSON: circular, or nested too deeply"
        ) from None
    if limit is not None and size > limit:
        raise TooLarge(f"{what} cannot be stored: {size:,} bytes as JSON, over the {limit:,} limit")
    return Json(text)


def _without_exponent(match: re.Match[str]) -> str:
    """With a decimal point, without which jsonb would hand 1e+22 back as an integer."""
    return f"{Decimal(match[1]):.1f}" if match[1] else match[0]


def _bad_part(value: Any, *, only_keys: bool = False) -> tuple[str, str] | None:
    """The path of the first part that JSON cannot hold as it is, and why."""
    if isinstance(value, dict | list | tuple):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and not isinstance(name, str):
                return "", f"the key {name!r:.40} is not text, as JSON's keys must be"
            if bad := _bad_part(name, only_keys=only_keys) or _bad_part(part, only_keys=only_keys):
                return f".{clean_text(str(name))}{bad[0]}", bad[1]
    elif not only_keys:
        try:
            _dump(value).encode()
        except UnicodeEncodeError:
            return "", "a string is not valid Unicode"
        except (TypeError, ValueError) as error:
            return "", str(error)
        if isinstance(value, str) and "\0" in value:
            return "", "a string holds a NUL character"
    return None


def decode(text: str | bytes) -> Any:
    """Read any JSON that the database holds, since SQL callers can store what Python cannot."""
    try:
        return json.loads(text)
    except ValueError:  # an integer with more digits than int() takes from text
        return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def clean_text(text: str) -> str:
    """Spell out the characters that PostgreSQL cannot store. For messages, not for data."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
