"""Several installations on one server, each with roles of its own."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from coordinator.db.schema import migration
from coordinator.db.schema.sources import BUNDLED
from tests.conftest import RUN_FOLDER
from tests.promises import frozen
from tests.support import wait_until
from tests.support.command import run_inline
from tests.support.server import Server, with_options

pytestmark = pytest.mark.direct
LEVELS = ("reader", "payloads", "worker", "admin")


@pytest.fixture
def server(open_folder, connect):
    """A connection to a server that has no roles of ours, with `.database(name)`."""
    server = Server(open_folder / "own")
    server.copy_from(Path(os.environ[RUN_FOLDER], "pristine"))
    server.start()
    conn = connect(server.dsn)

    def database(name):
        conn.execute(f'drop database if exists "{name}" with (force)')
        conn.execute(f'create database "{name}"')
        return with_options(server.dsn, dbname=name)

    return SimpleNamespace(execute=conn.execute, database=database)


@pytest.fixture
def small(release):
    """A release with nothing but the roles, which installs quickly."""
    files = [BUNDLED.code[f"sql/admin/{name}.sql"] for name in ("roles", "access")]
    return release(["create table _access (role name, level text);"], "".join(files))


def prefix(dsn, schema="coordinator"):
    with psycopg.connect(dsn) as conn:
        roles = [row[1] for row in conn.execute(f"select * from {schema}.standard_roles()")]
    start = roles[0].removesuffix("reader")
    assert roles == [start + level for level in LEVELS]
    return start


@pytest.mark.large
def test_names_follow_the_database_through_dropping_and_renaming(server, small):
    def install(name, schema="coordinator"):
        migration.upgrade(dsn := server.database(name), schema, sources=small)
        server.execute(f"grant {prefix(dsn, schema)}worker to app")
        return prefix(dsn, schema)

    server.execute(
        "create role app; create role coordinator_worker role app"
    )  # a DBA's preparation
    assert install("shop") == "coordinator_"
    assert install("staging") == "coordinator_staging_"
    assert install("shop") == "coordinator_"
    server.execute("drop database shop")
    assert install("staging") == "coordinator_staging_"
    assert install("other") == "coordinator_other_", "shop's logins would get in"
    assert install("x", "staging") == "coordinator_staging_x_"
    server.execute("alter database staging rename to old")
    odd = {install("staging"), install("My shop"), install("s" * 63)}
    assert len(odd) == 3 and all(re.fullmatch(r"coordinator_[0-9a-f]{12}_", each) for each in odd)
    server.execute("revoke coordinator_worker from app")
    assert install("fresh") == "coordinator_"


@pytest.mark.parametrize("prepared", [False, True])
def test_installers_that_start_together_do_not_share(server, small, connect, prepared):
    if prepared:
        server.execute("".join(f"create role coordinator_{level};" for level in LEVELS))
    dsns = [server.database(name) for name in "abc"]
    gate = connect(dsns[0], autocommit=False)
    gate.execute(
        ("comment on role {} is ''" if prepared else "create role {}").format("coordinator_reader")
    )
    waiting = "select count(*) = 3 from pg_stat_activity where wait_event_type = 'Lock'"
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(migration.upgrade, dsn, sources=small) for dsn in dsns]
        try:
            wait_until(lambda: server.execute(waiting).fetchone()[0], 60)
        finally:
            gate.rollback()
    assert all(run.result().changed for run in runs)
    prefixes = {prefix(dsn) for dsn in dsns}
    assert len(prefixes) == 3 and "coordinator_" in prefixes


def test_an_installer_that_is_no_superuser_finds_its_roles_again(server, small):
    server.execute("create role owner login createrole")
    for name, expected in [("a", "coordinator_"), ("b", "coordinator_b_"), ("b", "coordinator_b_")]:
        dsn = with_options(server.database(name), user="owner")
        server.execute(f"alter database {name} owner to owner")
        migration.upgrade(dsn, sources=small)
        assert prefix(dsn) == expected


@pytest.mark.slow
def test_a_second_install_says_its_roles_and_keeps_the_firsts_out(server, connect, psql):
    first, second, third = map(server.database, ("first", "second", "third"))
    assert "role" not in run_inline(["db", "upgrade", "--dsn", first], 0).stdout
    said = run_inline(["db", "upgrade", "--dsn", second], 0).stdout
    assert ", ".join(f"coordinator_second_{level}" for level in LEVELS) in said
    assert "coordinator_second_admin" in run_inline(["db", "roles", "--dsn", second], 0).stdout
    assert "coordinator_third_admin" in psql(third, migration.script()).stderr
    conn = connect(second)
    conn.execute("set role coordinator_second_worker; select coordinator.enqueue('t')")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        conn.execute("set role coordinator_admin; table coordinator.queue")


@pytest.mark.slow
def test_older_installs_that_share_are_reported_and_the_cure_works(server, connect):
    server.execute("".join(f"create role coordinator_{level};" for level in LEVELS))
    one, two = map(server.database, ("one", "two"))
    for dsn in (one, two):
        frozen.restore(dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    migration.upgrade(two)
    conn = connect(two)
    assert prefix(two) == "coordinator_"
    assert "also have rights in database one" in run_inline(["doctor", "--dsn", two], 1).stdout

    conn.execute(run_inline(["db", "roles", "--dsn", two], 0).stdout)
    for level in LEVELS:
        conn.execute(f"select coordinator.revoke_access('coordinator_{level}')")
    assert prefix(two) == "coordinator_two_"
    assert not conn.execute(
        "select from coordinator.diagnoses where code = 'shared_roles'"
    ).rowcount
