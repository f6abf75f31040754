"""Signals, locks and keys over HTTP."""

import uuid

import pytest

from coordinator import QueueTimeout, UnknownRequest, current_job


def test_a_workspace_signals_its_own_jobs_alone(ours, theirs, gpu):
    job = ours.co.task(lambda: current_job().wait_for("go"), name="waits", resource=gpu).enqueue()
    with pytest.raises(UnknownRequest):
        theirs.co.signal(job.id, "go", "theirs")
    path, body = f"/v1/jobs/{job.id}/signals", {"name": "go", "payload": {"z": 1, "a": None}}
    assert [ours.http.post(path, json=body).json()["status"] for _ in "12"] == ["sent", "repeated"]
    ours.co.work(until_empty=True)
    assert list(job.result().items()) == [("z", 1), ("a", None)]
    late = ours.http.post(path, json={"name": "late"})
    assert (late.status_code, late.json()["code"]) == (409, "already-ended")


def test_an_attempt_needs_the_capability_and_cannot_signal_itself(attempt, direct):
    able, unable = attempt(), attempt(capabilities=["run.child"])
    for http, status in ((able, 200), (unable, 403)):
        made = http.post("/v1/jobs", json={"task": "unserved"}).json()["id"]
        assert http.post(f"/v1/jobs/{made}/signals", json={"name": "go"}).status_code == status
        assert http.post("/v1/signals/wait", json={"name": "go"}).status_code == status
    own = able.post(f"/v1/jobs/{able.lease['id']}/signals", json={"name": "go"})
    assert own.status_code == 403
    direct.signal(able.lease["id"], "go", [1])
    answer = able.post("/v1/signals/wait", json={"name": "go"}).json()
    assert answer == {"status": "ready", "details": {"payload": [1]}}


def test_each_workspace_has_its_own_locks(ours, theirs):
    held = ours.http.post("/v1/locks", json={"name": "n"}).json()
    with theirs.co.lock("n", timeout=0), pytest.raises(QueueTimeout):
        ours.co.lock("n", timeout=0)
    waiting = ours.http.post("/v1/locks", json={"name": "n"}).json()
    assert waiting["details"]["gate"] == "serial_key"
    ours.http.post(f"/v1/tickets/{held['id']}/release", json={"token": held["token"]})
    assert ours.http.get(f"/v1/tickets/{waiting['id']}").json()["token"] > held["token"]


def test_a_job_takes_its_keys_as_fields(ours):
    body = {"task": "t", "unique_key": uuid.uuid4().hex, "debounce": 60, "serial_key": "s"}
    assert len({ours.http.post("/v1/jobs", json=body).json()["id"] for _ in "12"}) == 1


def test_on_failure_is_no_way_past_a_workspaces_priority(ours, direct, gpu):
    handler = {"task": "alert", "resource": gpu, "options": {"priority": 10**6}}
    job = ours.co.enqueue("unserved", queue_timeout=0.001, on_failure=handler)
    while direct.inspect(job.id).status != "terminal":
        direct.recover()
    [alert] = direct.queue(gpu)
    assert (alert.tenant, alert.priority) == (ours.name, 0)
