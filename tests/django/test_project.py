"""Settings, `migrate` and `manage.py coordinator`, outside of tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import coordinator
from coordinator.db.schema.sources import BUNDLED

slow = pytest.mark.slow
pytestmark = pytest.mark.direct

ELSEWHERE = """
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
             "jobs": DATABASES["default"]}
DATABASES["jobs"]["OPTIONS"] |= {"assume_role": "pg_database_owner", "isolation_level": 3}
COORDINATOR |= {"DATABASE": "jobs", "SCHEMA": "my jobs"}
"""
TRANSACTIONS = """
from asgiref.sync import async_to_sync
from django.db import connection, transaction
from coordinator import Coordinator, UnknownResource
from coordinator.django import co, outside_transaction
from probe.tasks import awrite, write, write_apart

with transaction.atomic():
    write.enqueue("rolled back")
    async_to_sync(awrite.aenqueue)("rolled back too")
    Coordinator(co.dsn).enqueue("write", {"text": "as without the app"}, conn=connection)
    with outside_transaction():
        write.enqueue("outside")
    transaction.set_rollback(True)
with transaction.atomic():
    assert write_apart.enqueue("apart").status().status == "queued"
    try:
        write.options(resource="typo").enqueue("refused")
    except UnknownResource:
        write.options(resource="narrow").enqueue("narrow")
async_to_sync(awrite.aenqueue)("alone")
"""
CHECK_SETTINGS = """
import json, sys
from django.conf import settings
settings.configure(INSTALLED_APPS=["coordinator.django"], DATABASES={
    "default": {"ENGINE": "django.db.backends.postgresql", "NAME": "unused"},
    "small": {"ENGINE": "django.db.backends.sqlite3"}})
from django.core.exceptions import ImproperlyConfigured
from coordinator.django import conf, project_coordinator
for settings.COORDINATOR in json.loads(sys.argv[1]):
    conf.config.cache_clear()
    try:
        print(project_coordinator())
    except ImproperlyConfigured as error:
        print(error)
"""


def test_each_version_of_the_schema_has_a_migration():
    migrations = Path(coordinator.__file__).parent.glob("django/migrations/0*.py")
    assert int(max(migrations).name[:4]) == BUNDLED.version


@slow
def test_the_library_and_its_commands_do_not_import_django():
    code = (
        "import sys, coordinator.cli.worker, coordinator.testing; sys.exit('django' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@slow
def test_wrong_settings_are_refused(probe):
    refusals = {
        "no key 'DATABSE'": {"DATABSE": "default"},
        "'other', which DATABASES lacks": {"DATABASE": "other"},
        "needs PostgreSQL, and DATABASES['small']": {"DATABASE": "small"},
        "must be a dict": ["default"],
        "a dict of settings for each name": {"RESOURCES": {"pdf": 2}},
        "lease_ttl must be seconds": {"LEASE_TTL": "soon"},
        "reserved by PostgreSQL": {"SCHEMA": "pg_jobs"},
    }
    lines = probe.python("-c", CHECK_SETTINGS, json.dumps([*refusals.values()])).splitlines()
    assert [want for want, line in zip(refusals, lines, strict=True) if want not in line] == []


@slow
def test_from_migrate_to_a_worker(open_project, empty_dsn, connect):
    probe, sql = open_project("tests/django/project", "PROBE_DSN", empty_dsn), connect(empty_dsn)
    assert "Installed coordinator" in probe.manage("migrate")
    probe.manage("shell", "-c", TRANSACTIONS)
    probe.manage("coordinator", "worker", "--until-empty", "--settings", "settings")
    written = [row.text for row in sql.execute("select text from probe_note order by 1")]
    assert written == ["after apart", "alone", "apart", "narrow", "outside"]

    # Named, its module is imported by a handler's process too, and needs the models.
    sql.execute("""select coordinator.enqueue('write_apart', '{"text": "named"}')""")
    probe.manage("coordinator", "worker", "probe.tasks:co", "--until-empty")
    assert sql.execute("select distinct state from coordinator.history").fetchall() == [
        ("completed",)
    ]

    probe.manage("coordinator", "run", "narrow", "--", "sh", "-c", "exit 7", "--settings", status=7)
    assert "Django's settings" in probe.manage("coordinator", "status", "--dsn", "x", status=2)

    sql.execute("comment on table coordinator._revision is 'older'")
    printed = probe.manage("migrate", COORDINATOR_DSN="dbname=other")
    assert "Upgraded coordinator" in printed and "coordinator.W001" in printed


@slow
def test_another_alias_schema_and_role(open_project, empty_dsn, connect):
    probe, sql = open_project("tests/django/project", "PROBE_DSN", empty_dsn), connect(empty_dsn)
    sql.execute(f"grant create on database {sql.info.dbname} to pg_database_owner")
    probe.manage("migrate", "--database", "jobs", PROBE_SETTINGS=ELSEWHERE)
    id = probe.manage("coordinator", "enqueue", "double", PROBE_SETTINGS=ELSEWHERE)
    assert sql.execute('select id from "my jobs".queue').fetchall() == [(int(id),)]
    owner = "select nspowner::regrole::text from pg_namespace where nspname = 'my jobs'"
    assert sql.execute(owner).fetchall() == [("pg_database_owner",)]
