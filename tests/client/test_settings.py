"""Where a client finds its database, and what it says when it cannot."""

import socket
import traceback

import pytest

from coordinator import (
    ConfigurationError,
    Coordinator,
    DatabaseUnavailable,
    InvalidArgument,
    SchemaError,
)
from tests.support.server import with_options

SECRET = "hunter" + "2"


def refusal(co, kind):
    with pytest.raises(kind) as caught:
        co.resources()
    assert "\n" not in str(caught.value)
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + repr(co)
    return str(caught.value)


@pytest.mark.direct
def test_a_wrong_dsn_fails_at_once_in_one_line_without_the_password(client, dsn):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # taken, and not listening
        nobody = f"postgresql://me:{SECRET}@127.0.0.1:{ours.getsockname()[1]}/db"
        assert "refused" in refusal(client(nobody, reconnect_timeout=600), DatabaseUnavailable)
    missing = with_options(dsn, dbname="missing", password=SECRET)
    assert '"missing" does not exist' in refusal(client(missing), DatabaseUnavailable)
    assert "not valid" in refusal(client(f"mysql://me:{SECRET}@/db"), ConfigurationError)


def test_a_missing_schema_says_what_to_run(client, empty_dsn):
    assert "coordinator db upgrade" in refusal(client(empty_dsn), SchemaError)


def test_the_environment_is_read_at_first_use_and_then_kept(dsn, monkeypatch):
    with Coordinator() as co:
        monkeypatch.setenv("COORDINATOR_DSN", dsn)
        co.enqueue("t")
        co.close()
        monkeypatch.setenv("COORDINATOR_DSN", "postgresql:///other?host=/nonexistent")
        assert (len(co.queue()), co.dsn, co.schema) == (1, dsn, "coordinator")


def test_bad_settings_are_named(other):
    for cause, call in [
        ("lease_ttl", lambda: Coordinator(lease_ttl=0)),
        ("lease_ttl", lambda: Coordinator(lease_ttl="30")),
        ("max_connections", lambda: Coordinator(max_connections=1)),
        ("timeout", lambda: other.acquire("gpu", timeout=float("nan"))),
        ("capcity", lambda: other.register_resource("gpu", capcity=2)),
        ("two", lambda: other.register_resource("gpu", capacity="two")),
        ("NUL", lambda: other.acquire("g\0pu")),
        ("resource", lambda: other.acquire(None)),
        ("task", lambda: other.enqueue(print)),
        ("whole number", lambda: other.job("abc")),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            call()


def test_more_connections_let_calls_run_side_by_side(client, other, proxy, meanwhile):
    co = client(proxy.dsn, max_connections=4)
    slow = proxy.hold_reply("pause")
    pausing = meanwhile(co.pause, "gpu")
    slow.wait()
    assert co.resource("gpu").state == "paused"
    slow.release()
    pausing.result(30)
