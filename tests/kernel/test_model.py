"""The SQL against the reference model: every gate, every pair of gates, and all together."""

import itertools

import pytest

from tests.kernel.machine import AdmissionMachine
from tests.kernel.scene import GATES

pytestmark = pytest.mark.direct  # owners attach

ALL_BUT_ALSO = tuple(gate for gate in GATES if gate != "also")  # whose order is judged less closely
SINGLES = [(), *itertools.combinations(GATES, 1), ALL_BUT_ALSO, GATES]
PAIRS = list(itertools.combinations(GATES, 2))


def name_of(gates):
    return {(): "plain", ALL_BUT_ALSO: "most", GATES: "all"}.get(gates) or "+".join(gates)


@pytest.mark.parametrize(
    "gates",
    [*SINGLES, *(pytest.param(pair, marks=pytest.mark.slow) for pair in PAIRS)],
    ids=name_of,
)
def test_the_sql_agrees_with_the_model(shared, kernel, gates, seeds):
    for seed in seeds(2):
        AdmissionMachine(shared, gates, seed).run(steps=100)
