"""Stands in for a payment provider."""

from decimal import Decimal


class CardDeclined(Exception):
    pass


async def pay(card: str, amount: Decimal, *, first_try: bool) -> None:
    if card == "flaky" and first_try:
        raise ConnectionError("the bank does not answer")
    if card == "empty":
        raise CardDeclined(f"the card does not cover {amount}")
