"""The SQL against the reference model, and broken copies of the SQL, to show that this can fail."""

import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.kernel.machine import AdmissionMachine

MIXES = {
    "plain": (),
    "weights": ("weights", "overload"),
    "hosts": ("hosts", "weights"),
    "tenants": ("tenants", "weights"),
    "fair_share": ("fair_share", "tenants"),
    "workspaces": ("workspaces", "budgets"),
    "also": ("also", "weights"),
    "also_gated": ("also", "weights", "hosts", "tenants", "fair_share", "overload"),
}
# Set MODEL_RUNS and MODEL_SEED to search further.
LONG_RUNS = int(os.environ.get("MODEL_RUNS", "3"))
LONG_SEED = os.environ.get("MODEL_SEED", "long")


def check(shared, gates, runs, steps, salt="quick"):
    run_state_machine_as_test(
        seed(f"{salt} {gates}")(lambda: AdmissionMachine(shared, gates)),
        settings=settings(
            max_examples=runs,
            stateful_step_count=steps,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize("mix", MIXES)
def test_the_sql_agrees_with_the_model(shared, mix):
    check(shared, MIXES[mix], runs=3, steps=80)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("mix", MIXES)
def test_the_sql_agrees_with_the_model_at_length(shared, mix):
    check(shared, MIXES[mix], runs=LONG_RUNS, steps=150, salt=LONG_SEED)
