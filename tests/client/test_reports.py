import pickle
from datetime import timedelta

import pytest

from coordinator import InvalidArgument, UnknownResource
from tests.support.server import with_options


def cancel_all(sql, ids):
    sql.execute("select coordinator.cancel(id) from unnest(%s::bigint[]) id", [ids])


def test_history_streams_every_row_once_although_times_tie(client, proxy, sql, clock):
    co = client(proxy.dsn)
    ids = co.enqueue_many("t", [{}] * 250).ids
    cancel_all(sql, ids)

    rows = co.history()
    assert next(rows).id == ids[0]
    assert sum('"history"' in statement for statement in proxy.statements) == 1
    assert [row.id for row in rows] == ids[1:]
    assert sum('"history"' in statement for statement in proxy.statements) == 3
    assert [row.id for row in co.history(newest_first=True, limit=30)] == ids[:-31:-1]


@pytest.mark.slow
def test_history_pages_through_the_attempts_of_one_job(other, clock):
    job = other.enqueue("t")
    for _ in range(25):
        job.cancel()
        job.retry()
    assert [row.attempt for row in other.history()] == list(range(1, 26))


def test_history_filters(co, sql, clock):
    early = co.enqueue("a", tenant="x", metadata={"run": 1, "by": "me"}).id
    late = co.enqueue("b", resource="gpu").id
    cancel_all(sql, [early])
    later = clock.advance(3600)
    cancel_all(sql, [late])

    for filters, expected in [
        ({"task": "a"}, [early]),
        ({"task": ["a", "b"], "state": "cancelled", "final": True}, [early, late]),
        ({"state": []}, []),
        ({"resource": "gpu", "tenant": None}, [late]),
        ({"metadata": {"run": 1}}, [early]),
        ({"since": later}, [late]),
        ({"until": later}, [early]),
        ({"until": timedelta(days=1)}, []),
        ({"task": "a' or true --"}, []),
    ]:
        assert [row.id for row in co.history(**filters)] == expected, filters
    with pytest.raises(InvalidArgument, match="colour"):
        list(co.history(colour="red"))


def test_status_and_records(co):
    with co.acquire("gpu", tenant="acme", agent="a1") as lease:
        co.enqueue("t", resource="gpu")
        status = co.status()
        [entry] = co.leases(tenant="acme")
    assert (status.totals.busy, status.totals.queued) == (1, 1)
    assert [(t.tenant, t.busy) for t in status.tenants] == [("acme", 1)]
    assert (entry.token, entry["slots"], dict(entry)["task"]) == (lease.token, [0], None)
    assert pickle.loads(pickle.dumps(entry)) == entry
    with pytest.raises(AttributeError, match="colour"):
        _ = entry.colour
    with pytest.raises(UnknownResource, match="nope"):
        co.resource("nope")


@pytest.mark.direct
def test_the_servers_display_settings_do_not_matter(client, dsn):
    options = "-c datestyle=german -c intervalstyle=iso_8601 -c search_path=nowhere"
    co = client(with_options(dsn, options=options, client_encoding="latin1"))
    co.register_resource("gpü😀", lease_ttl=timedelta(days=1, seconds=0.5), aging=0.00001)
    co.acquire("gpü😀").release()
    assert co.resource("gpü😀").lease_ttl == timedelta(days=1, seconds=0.5)
    assert [row.finished_at >= row.enqueued_at for row in co.history(since=timedelta(hours=1))] == [
        True
    ]
