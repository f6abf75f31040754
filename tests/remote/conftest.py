import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator
from tests.support.server import database


@pytest.fixture(scope="package")
def site(server_dsn, template):
    """One service and database for all these tests, which keep apart by their names."""
    from tests.support.service import run_service

    with database(server_dsn, template) as dsn, run_service(dsn) as service:
        yield service


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def direct(site, stack):
    """A client on the database itself."""
    return stack.enter_context(Coordinator(site.dsn))


@pytest.fixture
def gpu(direct):
    """The name of a new resource with one slot."""
    name = f"gpu-{uuid.uuid4().hex[:8]}"
    direct.register_resource(name, capacity=1)
    return name


class Workspace:
    """A new workspace, with its client token's `secret`, `http` client and library client `co`."""

    def __init__(self, site, stack):
        self.name = f"team-{uuid.uuid4().hex[:8]}"
        self.secret = site.token("client", self.name)
        self.http = site.client(self.secret)
        self.co = stack.enter_context(Coordinator(site.url, token=self.secret))


@pytest.fixture
def ours(site, stack):
    return Workspace(site, stack)


@pytest.fixture
def theirs(site, stack):
    return Workspace(site, stack)


@pytest.fixture
def meanwhile():
    """Calls a function in another thread, and returns its future."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


@pytest.fixture
def start_job(site, direct, connect):
    """Plays a worker in SQL: enqueues a job, takes it, and gives the lease's id and token."""
    sql = connect(site.dsn)

    def start_job(**options):
        name = uuid.uuid4().hex
        direct.register_resource(name, capacity=1)
        direct.enqueue("t", resource=name, **options)
        sql.execute("""select coordinator.register_worker(%s, %s, '{"t": {}}')""", [name, [name]])
        [job] = sql.execute(
            "select jobs from coordinator.exchange(%s, '[]', 1)", [name]
        ).fetchone()[0]
        return {"id": job["id"], "token": job["token"]}

    return start_job


@pytest.fixture
def attempt(site, start_job):
    """Starts a job, and gives an HTTP client with its attempt's token, `.secret` and `.lease`."""
    operator = site.client(site.token("operator"))

    def attempt(**options):
        lease = start_job(**options)
        secret = operator.post("/v1/attempt-tokens", json=lease).json()["secret"]
        http = site.client(secret)
        http.secret, http.lease = secret, lease
        return http

    return attempt
