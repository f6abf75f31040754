"""Users' text in a log is text, however the program has set logging up."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator import logs

HOSTILE = "\x1b]0;title\x07\r\x9b\u202e\nWARNING forged"
ESCAPED = r"\x1b]0;title\x07\r\x9b\u202e"

PROGRAM = """
import logging, sys
from coordinator import Coordinator
{set_up}
co = Coordinator()

@co.task(max_attempts=1)
def parse(text: str):
    raise ValueError(text)

@co.after_job
def hook(job, outcome):
    raise LookupError(job.args["text"])

parse.enqueue(sys.argv[1])
co.work(until_empty=True)
"""


@pytest.mark.parametrize(
    "set_up",
    [
        "",
        "logging.basicConfig()",
        "from coordinator.cli import logs; logs.start_logging(logs.LogLevel.INFO)",
    ],
)
def test_messages_and_tracebacks_are_escaped(dsn, set_up):
    log = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(set_up=set_up), HOSTILE],
        env=os.environ | {"COORDINATOR_DSN": dsn},
        capture_output=True,
        check=True,
    ).stderr.decode()
    assert log.replace("\n", "").isprintable()
    assert f"ValueError: {ESCAPED}\n    WARNING forged" in log
    assert f"LookupError: {ESCAPED}\n    WARNING forged" in log


@pytest.mark.parametrize("name", logs.LOGGERS)
def test_a_record_keeps_what_an_error_tracker_reads(caplog, name):
    error = ValueError(HOSTILE)
    logging.getLogger(name).error("job %d: %s", 7, error, exc_info=error)
    (record,) = caplog.records
    assert (record.msg, record.exc_info[1]) == ("job %d: %s", error)
    assert record.getMessage() == f"job 7: {ESCAPED}\n    WARNING forged"


def test_every_logger_of_the_package_escapes():
    named = {
        name
        for path in Path(logs.__file__).parent.rglob("*.py")
        for name in re.findall(r"^\w+ = logging\.getLogger\((.*)\)", path.read_text(), re.MULTILINE)
    }
    assert named == {f'"{name}"' for name in logs.LOGGERS}


@pytest.mark.slow
def test_a_child_process_logs_as_the_command_does(co, dsn, tmp_path):
    job = co.enqueue("child_runs", {"code": f"logging.getLogger('app').warning({HOSTILE!r})"})
    log = subprocess.run(
        [sys.executable, "-m", "coordinator", "worker", "tests.worker.app:co", "--until-empty"],
        env=os.environ | {"COORDINATOR_DSN": dsn, "FOLDER": str(tmp_path)},
        capture_output=True,
        check=True,
    ).stderr.decode()
    assert f"WARNING job {job.id}: {ESCAPED}\n    WARNING forged" in log
