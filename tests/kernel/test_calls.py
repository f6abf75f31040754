"""Calls by token against their rules: budgets, prices, and the holds of runtimes."""

from collections import Counter

import pytest

from tests.kernel.call_machine import CallMachine

pytestmark = pytest.mark.direct


@pytest.mark.parametrize("runs", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_calls_keep_to_their_budgets_and_holds(shared, kernel, seeds, runs):
    seen = sum((CallMachine(shared, seed).run(steps=80) for seed in seeds(runs)), Counter())
    assert seen["waits"] and seen["budget_exhausted"]
