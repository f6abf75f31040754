"""Django's stale connections are closed where the handler ran, with no recipe."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support import wait_until

pytest.importorskip("django")
pytestmark = [pytest.mark.slow, pytest.mark.direct]

PLACES = ["thread", "child", "asgiref", "asgiref_in_child", "to_thread"]
SHOP = "from pg_stat_activity where application_name = 'shop' and datname = current_database()"


@pytest.fixture
def start(dsn, pytestconfig):
    with contextlib.ExitStack() as stack:

        def start(max_age, concurrency=1):
            worker = subprocess.Popen(
                [sys.executable, "-m", "tests.worker.django_app", str(concurrency)],
                cwd=pytestconfig.rootpath,
                env=os.environ | {"COORDINATOR_DSN": dsn, "CONN_MAX_AGE": str(max_age)},
            )
            stack.enter_context(worker)
            stack.callback(worker.kill)

        yield start


def run(co, task):
    return co.enqueue(task, max_attempts=1).result(60)


def test_by_default_no_connection_outlives_its_job(co, sql, start):
    start(max_age=0, concurrency=2)
    for place in PLACES:
        run(co, place)
        wait_until(lambda: not sql.execute(f"select {SHOP}").fetchall())
    assert run(co, "outlasts_a_neighbour") is True


def test_a_lasting_connection_is_kept_until_it_is_cut(co, sql, start):
    start(max_age=600)
    for place in PLACES:
        first = run(co, place)
        assert place == "to_thread" or run(co, place) == first  # which may get another thread
        sql.execute(f"select pg_terminate_backend(pid, 5000) {SHOP}")
        assert run(co, place) != first
    run(co, "leaves_a_transaction_open")
    assert run(co, "in_transaction") is False
