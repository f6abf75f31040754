"""Most kernel tests share one database and its warm connections, emptied before each test."""

import contextlib
import os

import pytest

from tests.kernel.calls import START, Kernel
from tests.support import pooling
from tests.support.clock import Clock
from tests.support.server import database


class SharedDatabase:
    def __init__(self, dsn):
        self.dsn = dsn
        self.kernel = Kernel(dsn)
        self.others = []
        Clock(self.kernel.conn)
        tables = self.kernel.column("""
            select oid::regclass::text from pg_class
            where relnamespace = 'coordinator'::regnamespace and relkind in ('r', 'p')
                and not relispartition
        """)
        filled = [t for t in tables if self.kernel.value(f"select exists (select from {t})")]
        for index, table in enumerate(filled):
            self.kernel.run(f"create table public.installed_{index} as table {table}")
        deletes = ", ".join(f"d{index} as (delete from {t})" for index, t in enumerate(tables))
        self._emptying = ";".join(
            [
                f"with {deletes} update public.test_clock set now = '{START}'",
                *(
                    f"insert into {t} overriding system value table public.installed_{i}"
                    for i, t in enumerate(filled)
                ),
            ]
        )

    def close(self):
        for kernel in (self.kernel, *self.others):
            kernel.conn.close()

    def reach(self, dsn):
        if dsn != self.kernel.dsn:
            self.close()
            self.kernel, self.others = Kernel(dsn), []

    def empty(self):
        self.kernel.run(self._emptying)
        return self.kernel

    def other(self, index):
        if index == len(self.others):
            self.others.append(Kernel(self.kernel.dsn))
        return self.others[index]

    def reset_sessions(self):
        for kernel in (*self.others, self.kernel):
            kernel.conn.rollback()
            kernel.run("reset all; unlisten *; select pg_advisory_unlock_all()")
            list(kernel.conn.notifies(timeout=0))


@pytest.fixture(scope="package")
def shared(server_dsn, template):
    with database(server_dsn, template) as dsn, contextlib.closing(SharedDatabase(dsn)) as shared:
        yield shared


@pytest.fixture
def kernel(shared, direct):
    """A connection to an empty installation whose clock stands at START."""
    shared.reach(pooling.direct(shared.dsn) if direct else shared.dsn)
    yield shared.empty()
    shared.reset_sessions()


@pytest.fixture
def another(shared, kernel):
    """Each call gives one more connection to the database of `kernel`."""
    taken = []

    def another():
        taken.append(shared.other(len(taken)))
        return taken[-1]

    return another


@pytest.fixture
def private(own_server):
    """A database on a server where nothing else runs, so that counts of pages repeat exactly.

    A transaction in any database keeps dead rows from being pruned, DDL in any database can reset
    our cached plans, and a page that a vacuum has just cleaned costs differently.
    """
    with contextlib.closing(SharedDatabase(own_server.dsn)) as private:
        private.kernel.run("alter system set autovacuum = off")
        private.kernel.run("select pg_reload_conf()")
        yield private


@pytest.fixture
def seeds(request, capsys):
    """`seeds(n)` gives n seeds. $MODEL_SEED makes them others, and $MODEL_RUNS times as many."""
    salt, factor = os.environ.get("MODEL_SEED", "fixed"), int(os.environ.get("MODEL_RUNS", "1"))

    def seeds(count):
        for number in range(count * factor):
            capsys.readouterr()  # only the calls of a run that fails are of interest
            print(f"MODEL_SEED={salt}, run {number + 1}")
            yield f"{salt} {request.node.name} {number}"

    return seeds
