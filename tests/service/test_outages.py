"""What the server's log says of an outage of the database."""

import subprocess
import sys

import httpx
import pytest

from coordinator.errors import DatabaseError, DatabaseUnavailable
from coordinator.service.outages import OutageLog
from tests.support import wait_until
from tests.support.proxy import Proxy


@pytest.mark.slow
@pytest.mark.direct
def test_an_outage_is_logged_when_it_begins_and_when_it_ends(dsn, tmp_path):
    def logged(text):
        return [line for line in log.read_text().splitlines() if text in line]

    log = tmp_path / "log"
    with Proxy(dsn) as proxy, log.open("w") as stderr, httpx.Client(trust_env=False) as http:
        command = [sys.executable, "-m", "coordinator", "serve", "--port", "0", "--dsn", proxy.dsn]
        with subprocess.Popen(command, stderr=stderr) as server:
            try:
                health = wait_until(lambda: logged("http://"))[0].split()[-1] + "/healthz"
                wait_until(lambda: http.get(health, timeout=30).json().get("listening"))
                proxy.refusing = True
                proxy.cut()
                assert [http.get(health, timeout=30).status_code for _ in range(20)] == [503] * 20
                proxy.heal()
                wait_until(lambda: logged("work again"), timeout=60)
            finally:
                server.terminate()
    assert len(logged("calls to the database fail")) == len(logged("work again")) == 1
    assert len(logged("fail")) <= 3  # those two, and the listener's


def test_a_database_that_comes_and_goes_is_one_outage(caplog):
    outages = OutageLog()
    for _ in range(3):
        outages.failed("a request", DatabaseUnavailable("refused"))
        outages.succeeded()
    outages.failed("a request", DatabaseError("out of memory"))
    assert caplog.messages == [
        "calls to the database fail: refused",
        "a request failed: out of memory",
    ]
