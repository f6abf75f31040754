"""`coordinator db`, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.db.schema.sources import BUNDLED
from coordinator.errors import SchemaError
from tests.support.command import run_inline
from tests.support.schema import check_schema
from tests.support.server import with_options

pytestmark = pytest.mark.slow


def db(*arguments, status=0):
    return run_inline(["db", *arguments], status)


def db_process(*arguments, status=0, stdin=subprocess.DEVNULL):
    command = [Path(sys.executable).with_name("coordinator"), "db", *arguments]
    result = subprocess.run(command, stdin=stdin, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def test_url_starts_the_embedded_server_and_stop_stops_it(embedded_home):
    assert "No embedded server" in db("stop").stdout
    assert not embedded_home.exists()
    result = db_process("url")
    assert "using the embedded database" in result.stderr
    check_schema(result.stdout.strip())
    assert "Stopped" in db("stop").stdout
    assert "up to date" in db("upgrade").stdout


def test_url_prints_a_given_dsn_and_starts_nothing(embedded_home):
    assert db("url", "--dsn", "dbname=jobs").stdout == "dbname=jobs\n"
    assert not embedded_home.exists()


def test_upgrade_says_what_it_did(empty_dsn, connect):
    conn = connect(empty_dsn)
    command = ["upgrade", "--dsn", empty_dsn, "--schema", "Jobs"]
    assert db(*command).stdout == f"Installed version {BUNDLED.version} in schema 'Jobs'.\n"
    conn.execute('comment on table "Jobs"._revision is null')
    assert "Reinstalled" in db(*command).stdout
    conn.execute("""update "Jobs"._revision set version_num = '9999'""")
    assert "newer than this client's" in db(*command).stdout


def test_sql_prints_a_script_without_a_database(embedded_home, empty_dsn, psql):
    assert psql(empty_dsn, db("sql", "--schema", "Jobs é").stdout).returncode == 0
    again = db("sql", "--schema", "Jobs é", "--from", f"{BUNDLED.version:04}").stdout
    assert psql(empty_dsn, again).returncode == 0
    check_schema(empty_dsn, "Jobs é")
    assert not embedded_home.exists()


def test_uninstall_asks_first(dsn, sql):
    assert "add --yes" in db("uninstall", "--dsn", dsn, status=1).stderr
    keyboard, terminal = os.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        keys.write(b"n\n")
        asked = db_process("uninstall", "--dsn", dsn, status=1, stdin=stdin)
    assert sql.info.dbname in asked.stderr
    check_schema(dsn)

    assert "Dropped" in db("uninstall", "--dsn", dsn, "--yes").stdout
    with pytest.raises(SchemaError, match="not installed"):
        check_schema(dsn)


def test_failures_are_one_line(server_dsn):
    wrong = with_options(server_dsn, dbname="absent")
    for arguments, cause in [
        (["upgrade", "--dsn", wrong], '"absent" does not exist'),
        (["upgrade", "--dsn", "jobs"], "DSN is not valid"),
        (["sql", "--from", "9999"], "no version 9999"),
    ]:
        [line] = db(*arguments, status=1).stderr.splitlines()
        assert cause in line
