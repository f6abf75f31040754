"""Django's settings can be made only once, so each test runs a project in processes of its own."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.dsns import with_options


class Project:
    def __init__(self, folder, variable, dsn, root, stack):
        self.folder = Path(folder)
        self.dsn = dsn
        # Its test databases share the usual roles, as all of ours do.
        own = with_options(dsn, options="-c coordinator.shared_roles=on")
        self._env = os.environ | {variable: own, "PYTHONPATH": str(root)}
        self._stack = stack

    def python(self, *args, status=0, **env):
        """Returns all that it printed."""
        __tracebackhide__ = True
        process = self.start(*args, stdout=subprocess.PIPE, **env)
        printed, _ = process.communicate()
        assert process.returncode == status, printed
        return printed

    def manage(self, *args, **options):
        __tracebackhide__ = True
        return self.python("manage.py", *args, **options)

    def start(self, *args, stdout=None, **env):
        process = subprocess.Popen(
            [sys.executable, *map(str, args)],
            cwd=self.folder,
            env=self._env | env,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@pytest.fixture
def open_project(pytestconfig, server_dsn):
    pytest.importorskip("django")
    with contextlib.ExitStack() as stack:

        def open_project(folder, variable, dsn):
            stack.callback(drop_test_databases, server_dsn, dsn)
            root = pytestconfig.rootpath
            return Project(root / folder, variable, dsn, root, stack)

        yield open_project


def drop_test_databases(server_dsn, dsn):
    prefix = f"test_{conninfo_to_dict(dsn)['dbname']}"
    with psycopg.connect(server_dsn, autocommit=True) as conn:
        kept = conn.execute("select datname from pg_database where datname ^@ %s", [prefix])
        for (name,) in kept.fetchall():
            conn.execute(f"drop database {name} (force)")


@pytest.fixture
def probe(open_project, dsn):
    """tests/django/project, on a database that has our schema."""
    return open_project("tests/django/project", "PROBE_DSN", dsn)
