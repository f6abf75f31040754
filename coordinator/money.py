"""Prices and costs as people read them. One call's is tiny, so nothing is rounded."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

_PRICES = {
    "input_price": "in",
    "output_price": "out",
    "cached_input_price": "cached",
    "cache_write_price": "cache write",
}


def _amount(value: Decimal) -> str:
    return f"{value.normalize():f}"


def describe_price(model: Mapping[str, Any]) -> str:
    """Of a row of `models` or `model_settings`."""
    parts = [
        f"{_amount(model[key])} {word}" for key, word in _PRICES.items() if model[key] is not None
    ]
    return f"{model['currency']}: {', '.join(parts)}" if parts else ""


def describe_cost(attempt: Mapping[str, Any]) -> str:
    """Of a row of `history` or `model_calls`."""
    if attempt["cost"] is None:
        return "tokens estimated" if attempt["estimated"] else ""
    mark = " (estimated)" if attempt["estimated"] else ""
    return f"{_amount(attempt['cost'])} {attempt['currency']}{mark}"
