"""Commands and output over HTTP: by its routes, through the library, and on the job's page."""

import asyncio

import pytest

from coordinator import AsyncCoordinator, Coordinator, NotAuthorized, UnknownRequest
from coordinator.worker.shell import serving_shell_commands


def test_a_workspace_submits_and_only_who_may_reads_the_output(
    site, direct, gpu, ours, theirs, monkeypatch
):
    monkeypatch.setenv("PGAPPNAME", "a credential")
    script = r"printf '<b>\033[2J%s|%s\377\n' $A $PGAPPNAME"
    body = {"resource": gpu, "command": ["sh", "-c", script], "env": {"A": "1"}, "name": "<i>"}
    id = ours.http.post("/v1/commands", json=body).json()["id"]
    path = f"/v1/jobs/{id}/logs"
    assert ours.http.get(path).json() | {"cursor": ""} == {
        "status": "queued",
        "more": False,
        "cursor": "",
        "chunks": [],
    }
    with Coordinator(site.url, token=ours.secret) as remote, serving_shell_commands(remote):
        second = remote.submit(["echo", "é"], resource=gpu)
        remote.work(resources=[gpu], until_empty=True, handle_signals=False)
        assert [*second.logs()] == ["é\n"]
    page = ours.http.get(path, params={"wait_seconds": 30}).json()
    assert [chunk["text"] for chunk in page["chunks"]] == ["<b>\x1b[2J1|\\xff\n"]
    assert ours.http.get(path, params={"after": page["cursor"]}).json()["chunks"] == []
    assert next(direct.history(id=id)).submitted_by.startswith("token ")

    async def read(secret):
        async with AsyncCoordinator(site.url, token=secret) as co:
            return [chunk.data async for chunk in co.job(id).logs(follow=True)]

    assert asyncio.run(read(ours.secret)) == [b"<b>\x1b[2J1|\xff\n"]
    with pytest.raises(UnknownRequest, match=f"no job {id}"):
        asyncio.run(read(theirs.secret))
    observer = site.token("operator", role="admin-observer")
    with pytest.raises(NotAuthorized, match="read output"):
        asyncio.run(read(observer))

    page = f"/dashboard/pages/jobs/{id}"
    shown = site.client(site.token("operator")).get(page).text
    assert r"<pre>&lt;b&gt;\x1b[2J1|\xff" in shown
    assert "Submitted by" in shown
    hidden = site.client(observer).get(page)
    assert (hidden.status_code, "2J" in hidden.text) == (200, False)
