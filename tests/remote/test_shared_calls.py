"""Ticket calls over HTTP share commits, and each keeps its own token's rights."""

import asyncio
import json
import uuid

import httpx
import pytest

from coordinator import AsyncCoordinator
from tests.support import wait_until

CALLERS = 40


def turns(direct, resource):
    """How many turns admitted, and how many ended, the resource's tickets."""
    rows = list(direct.history(resource=resource))
    assert len(rows) == CALLERS
    return len({row.admitted_at for row in rows}), len({row.finished_at for row in rows})


async def test_the_librarys_callers_share_turns(site, ours, direct, gpu):
    direct.register_resource(gpu, capacity=CALLERS)
    async with AsyncCoordinator(site.url, token=ours.secret) as co:
        leases = await asyncio.gather(*(co.acquire(gpu) for _ in range(CALLERS)))
        await asyncio.gather(*(lease.release() for lease in leases))
    assert max(turns(direct, gpu)) <= CALLERS / 2
    assert {row.tenant for row in direct.history(resource=gpu)} == {ours.name}


async def test_separate_requests_share_turns(site, ours, direct, gpu, connect, monkeypatch):
    monkeypatch.setattr("coordinator.db.coalescing._MAX_WAIT_FOR_PREVIOUS", 60)
    direct.register_resource(gpu, capacity=CALLERS)
    headers = {"authorization": f"Bearer {ours.secret}"}
    async with httpx.AsyncClient(base_url=site.url, headers=headers, timeout=30) as http:

        def all_but_the_first_wait():
            batches = list(site.backend._arun.__self__._latest.values())
            return any(len(batch.calls) == CALLERS - 1 for batch in batches)

        async def behind_a_slow_turn(requests):
            with connect(site.dsn).transaction() as slow:
                slow.connection.execute("select coordinator.resume(%s)", [gpu])
                answers = asyncio.gather(*(http.post(path, json=body) for path, body in requests))
                await asyncio.to_thread(wait_until, all_but_the_first_wait)
            return [answer.json() for answer in await answers]

        tickets = await behind_a_slow_turn([("/v1/tickets", {"resource": gpu})] * CALLERS)
        answers = await behind_a_slow_turn(
            (f"/v1/tickets/{each['id']}/release", {"token": each["token"]}) for each in tickets
        )
    assert answers == [{"status": "released", "details": {}}] * CALLERS
    assert turns(direct, gpu) == (2, 2)


def share(workspace, *calls):
    listed = [{"function": function, "arguments": arguments} for function, arguments in calls]
    body = {"arguments": {"calls": json.dumps(listed)}}
    return workspace.http.post("/v1/sql/functions/exchange_tickets", json=body)


def test_each_call_of_a_list_meets_the_rules(ours, theirs, direct, gpu):
    direct.register_resource(gpu, capacity=3)
    with theirs.co.acquire(gpu) as lease:
        rows = share(
            ours,
            ("release", {"id": lease.id, "token": lease.token}),
            ("admission_status", {"id": lease.id}),
            ("acquire", {"resource": gpu, "options": json.dumps({"tenant": theirs.name})}),
            ("acquire", {"resource": gpu, "call_id": str(uuid.uuid4())}),
        ).json()["rows"]
        assert {r["n"]: r["status"] for r in rows} == {1: "lease_lost", 2: "unknown", 4: "admitted"}
        assert sorted(s.tenant for s in direct.leases(gpu)) == sorted([ours.name, theirs.name])


@pytest.mark.parametrize(
    "calls", [[], [("pause", {})], [("acquire_inference", {})], [("release", {})] * 101]
)
def test_a_list_holds_a_few_ticket_calls_and_nothing_else(ours, calls):
    answer = share(ours, *calls)
    assert (answer.status_code, answer.json()["code"]) == (400, "invalid-argument")
