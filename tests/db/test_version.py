"""The check that a client makes on its first connection."""

import pytest

from coordinator.db.schema import migration, version
from coordinator.db.schema.sources import BUNDLED
from coordinator.errors import SchemaError
from tests.support.schema import check_schema


def test_a_missing_schema_says_what_to_run(dsn):
    check_schema(dsn)
    with pytest.raises(SchemaError, match="not installed") as caught:
        check_schema(dsn, "My jobs")
    assert "`coordinator db upgrade --schema 'My jobs'`" in str(caught.value)
    assert "`coordinator db sql --schema 'My jobs'`" in str(caught.value)


def test_a_newer_schema_is_fine_and_an_older_is_not(empty_dsn, release, monkeypatch):
    migration.upgrade(empty_dsn, sources=release(["", ""], ""))
    monkeypatch.setattr(version, "BUNDLED", release([""], ""))
    check_schema(empty_dsn)
    monkeypatch.setattr(version, "BUNDLED", release(["", "", ""], ""))
    with pytest.raises(SchemaError, match="at version 2, and this client needs 3") as caught:
        check_schema(empty_dsn)
    assert "`coordinator db upgrade`" in str(caught.value)
    assert "`coordinator db sql --from 2`" in str(caught.value)


def test_a_role_without_grants_is_told_which_it_needs(empty_dsn, new_role, connect):
    migration.upgrade(empty_dsn)
    role, role_dsn = new_role()
    with pytest.raises(SchemaError, match="grant_access"):
        check_schema(role_dsn)
    connect(empty_dsn).execute(f"""
        grant usage on schema coordinator to {role};
        grant execute on function coordinator.schema_version to {role};
    """)
    check_schema(role_dsn)


def test_every_revision_has_its_module_and_its_sql():
    expected = set(range(1, BUNDLED.version + 1))
    for pattern in ("versions/*.py", "versions/*.sql"):
        assert {int(path.name[:4]) for path in BUNDLED.alembic.glob(pattern)} == expected
