"""Spans and logs."""

import json
import logging
import os
import subprocess
import sys

import pytest

from coordinator import Coordinator
from coordinator.cli.logs import LogLevel, start_logging
from tests.support.command import run_inline

pytestmark = pytest.mark.slow


APP = "tests.monitoring.traced_app"


def test_a_trace_runs_from_enqueue_to_handlers_and_their_logs(dsn, sql, tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", *arguments], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stderr

    env = os.environ | {"COORDINATOR_DSN": dsn, "SPANS": str(tmp_path / "spans")}
    env["COORDINATOR_LOG_FORMAT"] = "JSON"
    run(APP)
    garbled = {"trace": {"traceparent": 7, "tracestate": None}}
    sql.execute("select coordinator.enqueue('isolated', options => %s)", [json.dumps(garbled)])
    log = run("coordinator", "worker", f"{APP}:co", "--until-empty")

    spans = [json.loads(line) for line in (tmp_path / "spans").read_text().splitlines()]
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert sorted((span["name"], names.get(span["parent_id"], "")) for span in spans) == [
        ("inside", "process parent"),
        ("process flaky", "send flaky"),
        ("process flaky", "send flaky"),
        ("process isolated", ""),
        ("process isolated", "inside"),
        ("process parent", "send parent"),
        ("request", ""),
        ("send flaky", "request"),
        ("send parent", "request"),
    ]
    assert len({span["context"]["trace_id"] for span in spans}) == 2
    sent, failed, completed = (span for span in spans if span["name"].endswith("flaky"))
    assert failed["status"] == {"status_code": "ERROR", "description": "ValueError: not yet"}
    assert completed["attributes"]["coordinator.state"] == "completed"
    id = sent["attributes"]["messaging.message.id"]
    assert completed["attributes"]["messaging.message.id"] == id

    [line] = [e for e in map(json.loads, log.splitlines()) if e["message"] == "attempt 2"]
    assert (line["job_id"], line["job_task"], line["job_attempt"]) == (int(id), "flaky", 2)
    assert f"0x{line['span_id']}" == completed["context"]["span_id"]


def test_without_a_tracer_nothing_is_stored_or_imported(dsn, sql):
    program = (
        "import sys, coordinator\n"
        "co = coordinator.Coordinator(sys.argv[1])\n"
        "co.task(name='x')(lambda: None).enqueue()\n"
        "co.work(until_empty=True)\n"
        "assert 'opentelemetry' not in sys.modules\n"
        "import opentelemetry.trace\n"
        "co.enqueue('x')\n"
        "co.work(until_empty=True)\n"
    )
    subprocess.run([sys.executable, "-c", program, dsn], check=True)
    assert sql.execute("select options from coordinator._history").fetchall() == [({},), ({},)]


def test_a_handlers_own_log_lines_name_its_job(dsn, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    start_logging(LogLevel.WARNING)
    with Coordinator(dsn) as co:
        job = co.task(name="x")(lambda: logging.getLogger("app").warning("a\n\x1b[2J")).enqueue()
        co.work(until_empty=True)
    logging.getLogger("coordinator").setLevel(logging.NOTSET)
    assert f" WARNING job {job.id}: a\n    \\x1b[2J\n" in capsys.readouterr().err

    refused = run_inline(["serve"], 1, {"COORDINATOR_LOG_FORMAT": "xml"})
    assert "must be text or json" in refused.stderr
