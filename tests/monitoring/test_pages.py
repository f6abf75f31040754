"""The dashboard over HTTP. test_browser.py has what needs its script."""

import html
import re

from coordinator import Coordinator
from coordinator.service.dashboard import history
from tests.monitoring.busy import MARKUP
from tests.residency.fleet import Ticket, call
from tests.support import wait_until

PAGES = ("overview", "queue", "tenants", "runners", "models", "history")


def get(http, address, **query):
    response = http.get(f"/dashboard/pages/{address}", params=query or None)
    assert response.status_code == 200, response.text
    return response.text


def job_ids(page):
    return [int(id) for id in re.findall(r'href="#/jobs/(\d+)["?]', page)]


def act(http, action, **body):
    response = http.post(f"/dashboard/actions/{action}", json=body)
    return response.status_code, response.json().get("message")


def test_users_text_is_escaped_on_every_page(furnished):
    http, ids = furnished.http, furnished.ids
    pages = [get(http, name) for name in PAGES]
    pages += [get(http, f"jobs/{id}", step=MARKUP) for id in vars(ids).values()]
    pages += [get(http, "resource", name=MARKUP), get(http, "history", error=MARKUP)]
    pages += [get(http, "queue", resource=MARKUP, task=MARKUP, tenant=MARKUP)]
    for page in pages:
        assert "<img" not in page
        assert MARKUP in html.unescape(page)


def test_a_call_and_its_runtime_show_what_it_cost(furnished):
    models, call = get(furnished.http, "models"), get(furnished.http, f"jobs/{furnished.ids.call}")
    assert "usd: 0.15 in, 0.6 out" in models and "http://127.0.0.1:9/v1" in models
    for page in (models, call):
        assert "0.000021 usd (estimated)" in page


def test_a_job_shows_why_it_waits_or_how_it_went(furnished):
    http, ids = furnished.http, furnished.ids
    waiting = get(http, f"jobs/{ids.waiting}")
    assert "no live worker runs task" in waiting and 'data-action="cancel"' in waiting
    parent = get(http, f"jobs/{ids.tree}")
    assert "suspended" in parent and "<h2>Steps" in parent and ids.failed in job_ids(parent)
    assert "data-action" not in parent
    child = get(http, f"jobs/{ids.failed}")
    assert 'data-action="retry"' in child and ids.tree in job_ids(child)


def test_only_the_installations_operators_look_and_observers_change_nothing(furnished):
    service = furnished.service
    for path in ("/dashboard/pages/overview", "/metrics"):
        for secret, status in [
            (None, 401),
            (service.token("client"), 401),
            (service.token("operator", "acme"), 403),
        ]:
            assert service.client(secret).get(path).status_code == status
    observer = service.client(service.token("operator", role="admin-observer"))
    for page in ("overview", "queue", "history", f"jobs/{furnished.ids.failed}"):
        assert "data-action" not in get(observer, page)
    for http in (observer, service.client(service.token("operator", "acme"))):
        for action in ("cancel", "retry", "pause", "resume", "resize"):
            assert act(http, action, id=1, resource=MARKUP, capacity=9)[0] == 403

    frame = service.client().get("/", follow_redirects=True)
    assert "default-src 'none'" in frame.headers["content-security-policy"]
    assert "Sign in" in frame.text


def test_bad_addresses_name_the_cause(furnished):
    for address, status, words in [
        ("jobs/999999", 404, "no request 999999"),
        (f"jobs/{2**63}", 400, "less than"),
        ("resource?name=nope", 404, "no resource 'nope'"),
        ("queue?resource=nope", 404, "no resource 'nope'"),
        ("overview?window=year", 400, "window"),
        ("history?until=2030-01-01T00:00", 400, "timezone"),
        ("history?task=%00", 400, "NUL"),
    ]:
        response = furnished.http.get(f"/dashboard/pages/{address}")
        assert (response.status_code, words in html.unescape(response.text)) == (status, True)


def test_empty_pages_say_what_to_do_and_actions_take_effect(service, sql):
    http = service.client(service.token("operator"))
    for name in PAGES:
        assert 'class="empty"' in get(http, name)

    call(sql, "register_resource", name="gpu")
    first, second = Ticket(sql, "gpu", {}), Ticket(sql, "gpu", {})
    assert act(http, "pause", resource="gpu")[0] == 200
    assert act(http, "resize", resource="gpu", capacity="2")[0] == 200
    assert second.gate == "paused"
    assert act(http, "resume", resource="gpu")[0] == 200
    assert second.admitted
    assert "token " in str(sql.execute("table coordinator.changes").fetchall()[-1])
    assert "keeps its slot" in act(http, "cancel", id=first.id)[1]

    job = call(sql, "enqueue", task="x", resource="gpu")[0][0]
    assert act(http, "retry", id=job) == (409, f"{job} is already waiting or running.")
    assert act(http, "cancel", id=job) == (200, f"Cancelled {job}.")
    assert act(http, "cancel", id=job)[0] == 409
    assert act(http, "retry", id=job)[0] == 200
    assert call(sql, "inspect", id=job)[0].status == "queued"
    assert act(http, "resize", resource="gpu", capacity=0)[0] == 400
    assert act(http, "resize", resource="gpu")[0] == 400
    assert act(http, "resize", resource="typo", capacity=1)[0] == 404
    wait_until(lambda: "Queue depth" in get(http, "resource", name="gpu"))


def test_the_timeline_puts_each_holder_on_its_slots(service, sql):
    def rows(name):
        page = get(http, "resource", name=name)
        found = re.findall(r'<div class="slot"><span title="(.*?)">(.*?)</div>', page)
        return [(label, job_ids(bars)) for label, bars in found]

    http = service.client(service.token("operator"))
    call(sql, "register_resource", name="gpu", capacity=3)
    call(sql, "register_resource", name="cards", per_host=2)
    call(sql, "register_resource", name="api", unlimited=True)
    wide = Ticket(sql, "gpu", {"weight": 2})
    wide.release()
    a, b = Ticket(sql, "api", {}), Ticket(sql, "api", {"also": {"gpu": 1}})
    a.release()
    c, card = Ticket(sql, "api", {}), Ticket(sql, "cards", {"host": "h"})
    assert rows("gpu") == [("slot 0", [wide.id, b.id]), ("slot 1", [wide.id]), ("slot 2", [])]
    assert rows("api") == [("", [a.id, c.id]), ("", [b.id])]
    assert rows("cards") == [("h 0", [card.id])]


def test_paging_through_history_finds_each_match_once(service, dsn, monkeypatch):
    def search(address):
        found = []
        while True:
            page = get(http, address)
            found += job_ids(page)
            if not (older := re.search(r'href="#/(history\?[^"]*until[^"]*)"', page)):
                return found
            address = html.unescape(older[1])

    monkeypatch.setattr(history, "PAGE", 4)
    monkeypatch.setattr(history, "SCAN_LIMITS", (5, 12))
    http = service.client(service.token("operator"))
    with Coordinator(dsn) as co:
        co.register_resource("gpu")
        with co.acquire("gpu") as first:
            first.release("failed", error="100% of a_b")
        together = co.enqueue_many("x", [{}] * 14)
        co.cancel_where(task="x")  # many that end at one moment
        for _ in range(14):
            with co.acquire("gpu") as lease:
                lease.release("failed", error="100 OF axb")
        everything = [row.id for row in co.history(newest_first=True)]
    assert search("history") == everything
    assert sorted(search("history?task=x")) == [job.id for job in together]
    assert search("history?error=0%25+OF+a_") == [first.id]
    assert "Search further back" in get(http, "history", tenant="nobody")


def test_a_jobs_page_shows_its_keys_and_sends_signals(service, sql):
    http = service.client(service.token("operator"))
    job = call(sql, "enqueue", task="x", serial_key=MARKUP)[0][0]
    assert 'data-action="signal"' in get(http, f"jobs/{job}")
    signal = {"id": str(job), "name": MARKUP, "payload": '{"by": "finance"}'}
    assert act(http, "signal", **signal) == (200, f"Sent {job} the signal.")
    assert act(http, "signal", **signal) == (200, f"{job} already had this signal.")
    assert act(http, "signal", **signal | {"payload": "yes"})[0] == 400
    page = get(http, f"jobs/{job}")
    assert all(text in page for text in ("Serial key", "kept", "finance"))
    assert MARKUP not in page
    act(http, "cancel", id=job)
    assert act(http, "signal", id=job, name="late")[0] == 409


def test_a_resource_shows_its_hosts_gangs_and_what_is_held_back(service, sql):
    http = service.client(service.token("operator"))
    settings = {"name": "gpu", "per_host": 2, "backfill": True, "default_time_limit": 600}
    assert http.post("/v1/resources", json=settings).status_code == 204
    for host in ("h1", "h2"):
        declared = {"resource": "gpu", "host": host, "tags": ["a100"], "disabled_slots": [0]}
        assert http.post("/v1/hosts", json=declared).status_code == 204
        query = "select coordinator.register_worker(%s, '{gpu}', '{\"train\": {}}', %s)"
        sql.execute(query, [host, host])
    assert [row["idle"] for row in http.get("/v1/hosts").json()] == [1, 1]
    asked = {"resource": "gpu", "requires": ["a100"], "devices": 1}
    gang = asked | {"task": "train", "hosts": 2, "preemptible": True}
    job = http.post("/v1/jobs", json=gang).json()["id"]
    for host in ("h1", "h2"):
        sql.execute("select coordinator.exchange(%s, want => 1)", [host])
    urgent = asked | {"host": "h1", "priority": 1000, "time_limit": 5}
    ticket = http.post("/v1/tickets", json=urgent).json()["id"]

    page = " ".join(re.sub("<[^>]*>", " ", get(http, "resource", name="gpu")).split())
    for text in (f"rank 1 of job {job}", f"preempted for {ticket}", "h2 1 of 2 0 a100"):
        assert text in page
    assert f"Until {ticket} ticket h1 1 preempted work has stopped" in page
    members = get(http, f"jobs/{job}").partition("<h2>Members")[2]
    assert members.count("preempted") == 2
