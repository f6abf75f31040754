"""JSON that a person has typed."""

import json
from collections import Counter
from typing import Any


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, but it refuses NaN, and does not just keep the last of two values for a key."""
    try:
        return json.loads(text, parse_constant=_refuse, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"not JSON: {error}") from None


def _refuse(constant: str) -> None:
    raise ValueError(f"not JSON: {constant} is not a JSON value")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name[:80]!r} is given twice")
    return value
