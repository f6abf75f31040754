import shutil
import subprocess
import uuid

import psycopg
import pytest

from coordinator.db.schema import migration
from coordinator.db.schema.sources import BUNDLED, Sources
from tests.promises import frozen
from tests.support import pooling
from tests.support.server import with_options


@pytest.fixture
def release(tmp_path):
    """Makes a small release of the schema from its revisions' SQL and its functions and views."""

    def release(revisions, code):
        root = tmp_path / f"100% release {uuid.uuid4().hex}"
        versions = root / "alembic/versions"
        versions.mkdir(parents=True)
        shutil.copy(BUNDLED.alembic / "env.py", root / "alembic")
        for number, text in enumerate(revisions, 1):
            shutil.copy(BUNDLED.alembic / "versions/0001_kernel.py", versions / f"{number:04}_x.py")
            (versions / f"{number:04}_x.sql").write_text(text)
        (root / "sql").mkdir()
        (root / "sql/code.sql").write_text(code)
        (root / "sql/order.txt").write_text("code.sql\nversion.sql\n")
        shutil.copy(BUNDLED.root / "sql/admin/version.sql", root / "sql")
        return Sources(root)

    return release


@pytest.fixture
def psql(postgres_bin):
    """Runs a script as a DBA would, and returns the finished process."""

    def psql(dsn, script, *, stop_on_error=True):
        command = [postgres_bin / "psql", "-X", "-q", f"-vON_ERROR_STOP={stop_on_error:d}", dsn]
        return subprocess.run(command, input=script, capture_output=True, text=True)

    return psql


@pytest.fixture
def dump(postgres_bin):
    """Returns a database's definitions, with function bodies, owners and grants."""

    def dump(dsn):
        text = subprocess.check_output([postgres_bin / "pg_dump", "--schema-only", dsn], text=True)
        return [line for line in text.splitlines() if not line.startswith("\\")]  # random keys

    return dump


@pytest.fixture(params=["alembic", "script"])
def install(request, psql):
    """Installs or upgrades in each of the two ways."""

    def install(dsn, sources=BUNDLED, *, schema="coordinator", from_version=0):
        if request.param == "alembic":
            migration.upgrade(dsn, schema, sources=sources)
        else:
            result = psql(dsn, migration.script(schema, from_version=from_version, sources=sources))
            assert (result.returncode, result.stderr) == (0, "")

    return install


@pytest.fixture
def format_1(empty_dsn, template):
    """The DSN of a database that release 0.1.0 made and used. The template has made its roles."""
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    return empty_dsn


@pytest.fixture
def new_role(empty_dsn):
    """Makes a role without privileges, and returns its name and its DSN for `empty_dsn`."""
    names = []

    def new_role():
        names.append(name := f"role_{uuid.uuid4().hex}")
        with psycopg.connect(empty_dsn) as conn:
            conn.execute(f"create role {name} login password '{name}'")
        return name, with_options(pooling.direct(empty_dsn), user=name, password=name)

    yield new_role
    with psycopg.connect(empty_dsn) as conn:
        for name in names:
            conn.execute(f"drop owned by {name} cascade; drop role {name}")
