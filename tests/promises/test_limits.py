"""Each row of docs/limits.md, at the number that it states and one past it."""

import json
import re
from pathlib import Path

import psycopg
import pytest

from coordinator import Coordinator, CoordinatorError
from tests.kernel.calls import Kernel
from tests.promises.caps import capped
from tests.promises.probes import PROBES, Rig
from tests.support.clock import Clock
from tests.support.server import database
from tests.support.service import run_service

PAGE = Path(__file__).parents[2] / "docs/limits.md"
UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
ROW = re.compile(r"^\| (.+?) \| ([\d,]+) ?(\w*) \|", re.MULTILINE)
LIMITS = {
    what: int(number.replace(",", "")) * UNITS.get(unit, 1)
    for what, number, unit in ROW.findall(PAGE.read_text())
}
SLOW = {
    "Depth of a tree",
    "Dependencies of a job",
    "Dependencies of all its jobs",
    "Jobs finished",
    "Attempts in a page of the feed",
    "Ids in an erasure",
    "Rows of a view in one answer",
    "Machines in a report",
    "Machines in a reconcile",
}


@pytest.fixture(scope="module")
def rig(server_dsn, template, tmp_path_factory):
    with database(server_dsn, template) as dsn, run_service(dsn) as service, Coordinator(dsn) as co:
        kernel = Kernel(dsn)
        with kernel.conn:
            Clock(kernel.conn)
            yield Rig(kernel, co, service, tmp_path_factory.mktemp("limits"))


def test_every_row_has_a_probe():
    rows = re.findall(r"^\| (?!What|\*\*)(.+?) \|", PAGE.read_text(), re.MULTILINE)
    assert rows == list(LIMITS) == list(PROBES)


@pytest.mark.parametrize(
    "what", [pytest.param(what, marks=[pytest.mark.slow] * (what in SLOW)) for what in LIMITS]
)
def test_at_the_limit_and_past_it(rig, what):
    with capped(rig.kernel.conn):
        assert PROBES[what](rig, LIMITS[what])
    with capped(rig.kernel.conn):
        try:
            taken, refusal = PROBES[what](rig, LIMITS[what] + 1), None
        except (psycopg.Error, CoordinatorError, ValueError) as error:
            taken, refusal = False, error
    assert not taken
    if refusal:
        assert getattr(refusal, "sqlstate", None) in (None, "CO009", "22023", "CO021", "CO030")
        assert len(str(refusal).splitlines()[0]) < 300


def test_a_small_body_of_huge_numbers_is_refused_before_they_are_written_out(rig):
    def enqueue(args):
        body = {"arguments": {"task": "idle", "args": args}}
        return rig.operator.post("/v1/sql/functions/enqueue", json=body).status_code

    with capped(rig.kernel.conn):
        for number in ("1e130000", "0e-16000"):
            assert enqueue(f'{{"k": [{",".join([number] * 50_000)}]}}') == 413
    keyed = {"arguments": {"task": "idle", "idempotency_key": "12e3456789012ab"}}
    assert rig.operator.post("/v1/sql/functions/enqueue", json=keyed).status_code == 200
    assert enqueue(json.dumps({"text": "1e130000," * 50_000, "number": 1e300})) == 200
