"""JSON and text that PostgreSQL is sure to accept, so that one value cannot fail a batch."""

import json
import re
from decimal import Decimal
from typing import Any, NoReturn

from coordinator.errors import InvalidArgument, TooLarge

MAX_BYTES = 1 << 20

_ESCAPED_NUL = re.compile(r"(?<!\\)(?:\\\\)*\\u0000")


class Json(str):
    """Text that is already JSON."""

    __slots__ = ()


def _refuse(value: object) -> NoReturn:
    raise TypeError(f"a value of type {type(value).__name__} has no JSON form")


# Spaced as PostgreSQL prints jsonb, so that both sides measure the same size.
_dump = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, default=_refuse
).encode


def encode(value: Any, what: str, limit: int | None = MAX_BYTES) -> Json:
    """Return `value` as JSON, or raise an error that calls it `what`."""
    try:
        text = _dump(value)
        size = len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} cannot be stored: a string is not valid Unicode") from None
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"{what} cannot be stored as JSON: {error}") from None
    except RecursionError:
        raise InvalidArgument(
            f"{what} cannot be stored as JSON: circular, or nested too deeply"
        ) from None
    if limit is not None and size > limit:
        raise TooLarge(f"{what} cannot be stored: {size:,} bytes as JSON, over the {limit:,} limit")
    if "\\u0000" in text and _ESCAPED_NUL.search(text):
        raise InvalidArgument(f"{what} cannot be stored: a string holds a NUL character")
    return Json(text)


def decode(text: str | bytes) -> Any:
    """Read any JSON that the database holds, since SQL callers can store what Python cannot."""
    try:
        return json.loads(text)
    except ValueError:  # an integer with more digits than int() takes from text
        return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))


def clean_text(text: str) -> str:
    """Spell out the characters that PostgreSQL cannot store. For messages, not for data."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
