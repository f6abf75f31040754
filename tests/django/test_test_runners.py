"""The cases in project/probe pass under each test runner, and leave the real database alone."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.dsns import with_options

pytestmark = [pytest.mark.slow, pytest.mark.direct]

POOLED = """
DATABASES["default"]["CONN_MAX_AGE"] = 0
DATABASES["default"]["OPTIONS"]["pool"] = True
"""


@pytest.fixture(autouse=True)
def real_database_stays_untouched(sql):
    yield
    assert not sql.execute("select is_called from coordinator._request_id").fetchone().is_called
    assert sql.execute("select name from coordinator.resources").fetchall() == [("default",)]


def test_manage_py_test_in_parallel(probe, dsn):
    printed = probe.manage("test", "-p", "cases_*.py", "--parallel", 2, COORDINATOR_DSN=dsn)
    assert "Ran 0" not in printed and "\nOK" in printed


def test_pytest_django_and_then_a_kept_database(probe, connect):
    selected = "marked or WithClassData or WithoutDatabase or test_async"
    command = "-m", "pytest", "-q", "--reuse-db", "-k", selected
    assert " passed" in probe.python(*command, PROBE_SETTINGS=POOLED)

    # A test run was killed, and since then the package has been upgraded.
    name = f"test_{conninfo_to_dict(probe.dsn)['dbname']}"
    with connect(with_options(probe.dsn, dbname=name)) as kept:
        kept.execute("select coordinator.enqueue('left behind')")
        kept.execute("comment on table coordinator._revision is 'older'")
    case = "probe.cases_jobs.InOneTransaction.test_time_moves_as_far_as_asked"
    assert "Upgraded coordinator" in probe.manage("test", case, "--keepdb", "-v2")
