import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from coordinator.service import metrics
from tests.monitoring.busy import MARKUP


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples]
    values = {
        (s.name.removeprefix("coordinator_"), *(v for _, v in sorted(s.labels.items()))): s.value
        for s in samples
    }
    assert len(values) == len(samples)
    return values


def test_a_scrape_has_the_installations_figures(furnished):
    expected = {
        ("slots", MARKUP): 2,
        ("slots_busy", MARKUP): 1,
        ("queued", MARKUP): 1,
        ("delayed", MARKUP): 1,
        ("unserved", MARKUP): 1,
        ("paused", MARKUP): 0,
        ("admissions_total", MARKUP): 4,
        ("attempts_total", MARKUP, "completed"): 1,
        ("attempts_total", MARKUP, "failed"): 1,
        ("rate_per_second", MARKUP, "600/min"): 10,
        ("budget_used", MARKUP, "tokens"): 400,
        ("model_memory_bytes", MARKUP, "models"): 9 << 30,
        ("demand", "queued"): 3,
        ("runners", "running"): 1,
        ("runner_waits", "starting"): 3,
        ("runner_waits", "no_template"): 0,
        ("runner_waits_stuck", "starting"): 0,
        ("runner_activity", "idle"): 1,
        ("manual_runners",): 0,
        ("provisioners",): 1,
        ("templates_failing",): 0,
        ("metrics_truncated",): 0,
    }
    values = scrape(furnished.http)
    assert {key: values.get(key) for key in expected} == expected
    assert values["oldest_wait_seconds", MARKUP] > 0
    assert ("slots", "models") not in values

    manual = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    names = re.findall(r"# TYPE coordinator_(\w+)", furnished.http.get("/metrics").text)
    assert [n for n in names if f"`{n.removesuffix('_created')}`" not in manual] == []


def test_callers_cannot_add_series(furnished, monkeypatch):
    http = furnished.http

    def use(n):
        job = {"task": f"task {n}", "tenant": f"tenant {n}", "options": {"labels": [f"label-{n}"]}}
        id = http.post("/v1/jobs", json=job).raise_for_status().json()["id"]
        http.get(f"/v1/jobs/{id}")
        http.get(f"/nowhere/{n}")
        http.request(["COPY", "LOCK", "MOVE"][n], "/healthz")

    use(0)
    scrape(http)
    before = scrape(http)
    use(1)
    use(2)
    after = scrape(http)
    assert after.keys() == before.keys()
    assert after["http_request_seconds_count", "GET", "/v1/jobs/{id}", "2xx"] == 3

    monkeypatch.setattr(metrics, "MAX_ROWS", 2)
    values = scrape(http)
    assert (sum(key[0] == "queued" for key in values), values["metrics_truncated",]) == (2, 1)
