"""Choosing the database and the schema."""

import traceback

import pytest

from coordinator.db.schema import migration
from coordinator.db.target import resolve_dsn, resolve_schema
from coordinator.errors import ConfigurationError

PASSWORD = "hunter2"


def test_an_argument_beats_the_environment_which_beats_the_default(monkeypatch):
    assert resolve_schema(None) == "coordinator"
    monkeypatch.setenv("COORDINATOR_SCHEMA", "Jobs")
    monkeypatch.setenv("COORDINATOR_DSN", "dbname=a\r\n")
    assert (resolve_schema(None), resolve_dsn(None, "s")) == ("Jobs", "dbname=a")
    assert (resolve_schema("mine"), resolve_dsn("dbname=b", "s")) == ("mine", "dbname=b")


@pytest.mark.parametrize(
    "dsn",
    [
        "postgres://ann:p%40ss@[::1]:5432,localhost:5433/jobs?sslmode=require",
        "postgresql:///jobs?user=ann@example&host=/run/a@b",
        "host=@abstract password='a@b/c d'",
        "service=jobs",
    ],
)
def test_libpqs_spellings_pass_unchanged(dsn):
    assert resolve_dsn(dsn, "s") == dsn


def test_sqlalchemys_spelling_is_understood():
    assert resolve_dsn("postgresql+psycopg://ann@/jobs", "s") == "postgresql://ann@/jobs"


@pytest.mark.parametrize(
    "dsn",
    [
        f"mysql://ann:{PASSWORD}@localhost/jobs",
        f"postgresql://ann:{PASSWORD}%zz@localhost/jobs",
        f"postgresql://ann:x@{PASSWORD}@localhost/jobs",
        f"postgresql://ann:{PASSWORD}/x@localhost/jobs",
        f"postgresql://ann:12/{PASSWORD}@localhost/jobs",
        f"host=localhost password=two {PASSWORD}",
        f"password={PASSWORD}\udcff",
    ],
)
def test_a_malformed_dsn_is_refused_without_showing_its_password(dsn):
    with pytest.raises(ConfigurationError, match="DSN is not valid") as caught:
        resolve_dsn(dsn, "s")
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_failed_connection_names_the_cause_and_not_the_password(tmp_path):
    with pytest.raises(ConfigurationError, match=r"cannot connect.*socket") as caught:
        migration.upgrade(f"host={tmp_path} password={PASSWORD}")
    assert "\n" not in str(caught.value)
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("é" * 32, "over 63 bytes"),
        ("a\0b", "printable"),
        ("pg_x", "reserved"),
        ("$user", "reserved"),
    ],
)
def test_a_schema_name_that_postgresql_would_mangle_is_refused(name, reason):
    with pytest.raises(ConfigurationError, match=reason):
        resolve_schema(name)


@pytest.mark.parametrize(
    ("switch", "reason"), [("off", "forbids"), ("False", "forbids"), ("of", "must be on or off")]
)
def test_the_embedded_database_can_be_forbidden(embedded_home, monkeypatch, switch, reason):
    monkeypatch.setenv("COORDINATOR_EMBEDDED", switch)
    with pytest.raises(ConfigurationError, match=reason):
        resolve_dsn(None, "s")
    assert not embedded_home.exists()
    assert resolve_dsn("dbname=a", "s") == "dbname=a"
