"""Placement against its rules: backfill, preemption and gangs alone, and with all the rest."""

import itertools

import pytest

from tests.kernel.lab_machine import FEATURES, LabMachine

pytestmark = pytest.mark.direct

CORE = FEATURES[:3]
QUICK = [*itertools.combinations(CORE, 1), CORE, FEATURES]
SLOW = [(*CORE, other) for other in FEATURES[3:]]
SLOW += [("backfill", "tenants"), ("backfill", "costs"), ("preemption", "fair_share")]


@pytest.mark.parametrize(
    "features",
    [*QUICK, *(pytest.param(features, marks=pytest.mark.slow) for features in SLOW)],
    ids=lambda features: "all" if features == FEATURES else "+".join(features),
)
def test_placement_keeps_its_rules(shared, kernel, features, seeds):
    for seed in seeds(1):
        LabMachine(shared, features, seed).run(steps=70)
