import shutil
from types import SimpleNamespace

import psycopg
import pytest
from psycopg.rows import namedtuple_row

from coordinator import Coordinator
from tests.monitoring.browsing import Site
from tests.monitoring.busy import furnish
from tests.support import missing, pooling
from tests.support.server import database
from tests.support.service import run_service


@pytest.fixture(scope="module")
def furnished(server_dsn, template, in_background):
    """A service with something on every page, shared by a module's tests."""
    with (
        database(server_dsn, template, in_background) as dsn,
        run_service(pooling.with_setting(dsn, "role", "coordinator_admin")) as service,
    ):
        ids = furnish(dsn, service)
        secret = service.token("operator")
        yield SimpleNamespace(
            dsn=dsn, service=service, ids=ids, secret=secret, http=service.client(secret)
        )


@pytest.fixture(scope="module")
def lab(server_dsn, template, in_background):
    """An empty service, shared by a module's tests. Each makes resources of its own."""
    with (
        database(server_dsn, template, in_background) as dsn,
        run_service(pooling.with_setting(dsn, "role", "coordinator_admin")) as service,
        Coordinator(dsn) as co,
        psycopg.connect(dsn, autocommit=True, row_factory=namedtuple_row) as sql,
    ):
        secret = service.token("operator")
        yield SimpleNamespace(dsn=dsn, service=service, secret=secret, co=co, sql=sql)


@pytest.fixture(scope="module")
def expect():
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect


@pytest.fixture(scope="module")  # no longer, since it keeps an event loop running in this thread
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or missing("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, the page's policy is broken, or another site is asked."""
    faults, hosts = [], set()
    with browser.new_context(timezone_id="Asia/Tokyo") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert (faults, len(hosts)) == ([], 1)


@pytest.fixture
def site(page, lab):
    return Site(page, lab.service.url, lab.secret)
