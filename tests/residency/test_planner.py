import json
from pathlib import Path

import pytest

from coordinator import Coordinator, InvalidArgument
from tests.support.server import database

CASES = json.loads(Path(__file__).with_name("planner-cases.json").read_text())["cases"]


@pytest.fixture(scope="module")
def co(server_dsn, template):
    with database(server_dsn, template) as dsn, Coordinator(dsn) as co:
        yield co


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(co, case):
    assert co.plan_residency(case["input"]) == case["expected"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"request": {"model": "m", "bytes": 1}}, "needs budget_bytes"),
        ({"budget_bytes": 1, "request": {"model": "m"}}, "the request needs bytes"),
        (
            {"budget_bytes": 1, "residents": [{"bytes": 1}], "request": {"model": "m", "bytes": 1}},
            "needs model",
        ),
    ],
)
def test_a_missing_field_is_named(co, given, message):
    with pytest.raises(InvalidArgument, match=message):
        co.plan_residency(given)


def test_spellings_of_keep_alive_and_size(co, connect):
    conn = connect(co.dsn)

    def read(function, values):
        query = f"select coordinator.{function}(%s::jsonb)"
        return {v: conn.execute(query, [json.dumps(v)]).fetchone()[0] for v in values}

    never = float("inf")
    keep_alives = {90: 90, 1.5: 1.5, 0: 0, "0": 0, -1: never, "-1": never, "-1m": never}
    keep_alives |= {"5m": 300, "1h30m": 5400, "300": 300, "1.5s": 1.5, "250ms": 0.25, "2µs": 2e-6}
    keep_alives |= dict.fromkeys(["1d", "", "soon", "5 m", "m", True])
    assert read("_keep_alive", keep_alives) == keep_alives
    sizes = {7: 7, "20GB": 20 * 10**9, "1.5 gib": 3 * 2**29, "512M": 512 * 10**6, "9 B": 9}
    sizes |= dict.fromkeys([-1, "", "GB", "1,5GB", "2000TB", "1 ib"])
    assert read("_bytes", sizes) == sizes
