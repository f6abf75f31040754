import os
import pty
import re
import select
import subprocess
import sys
import termios

import pytest

from coordinator import Coordinator
from tests.support import wait_until
from tests.support.command import run_inline

ODD = "[red]a\x1b[2J"
HOLDER = '{"time_limit": 3600, "agent": "ada", "metadata": {"program": "train.py"}}'


def test_piped_it_prints_one_screen_in_which_names_are_text(service, dsn):
    with Coordinator(dsn) as co:
        co.register_resource(ODD, capacity=2)
        job = co.enqueue("embed", resource=ODD, tenant="acme")
        with co.acquire(ODD) as lease:
            direct = run_inline(["top", "--dsn", dsn]).stdout
            env = {"COORDINATOR_API_TOKEN": service.token("operator")}
            remote = run_inline(["top", ODD, "--dsn", service.url], env=env).stdout
    for screen in (direct, remote):
        lines = [line.split() for line in screen.splitlines()]
        assert "1 slots busy, 1 waiting" in screen and "\x1b" not in screen
        assert [r"[red]a\x1b[2J", "available", "|||||.....", "1/2", "1"] in [n[:5] for n in lines]
        assert [str(lease.id), r"[red]a\x1b[2J", "ticket"] in [line[:3] for line in lines]
        assert lines[-1][0] == str(job.id) and "no live worker" in screen
    assert "no resource" in run_inline(["top", "nope", "--dsn", dsn], 1).stderr


def test_it_names_commands_and_tells_times_in_the_local_zone(dsn, sql):
    sql.execute(f"alter database {sql.info.dbname} set timezone = 'Asia/Kolkata'")
    with Coordinator(dsn) as co:
        co.register_resource("gpu", backfill=True, capacity=2)
        sql.execute("select coordinator.acquire('gpu', options => %s)", [HOLDER])
        sql.execute("select coordinator.acquire('gpu', options => %s)", ['{"weight": 2}'])
        screen = run_inline(["top", "--dsn", dsn]).stdout
    assert "train.py, agent ada" in screen
    assert re.search(r"\d\d:\d\d:\d\d(?![+\d])", screen.splitlines()[-1]), screen
    assert "+05:30" not in screen


@pytest.mark.slow
def test_on_a_terminal_it_refreshes_until_q_and_puts_the_terminal_back(dsn):
    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return text in seen

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    settings, seen = termios.tcgetattr(theirs), bytearray()
    command = [sys.executable, "-m", "coordinator", "top", "--dsn", dsn, "--interval", "0.1"]
    env = os.environ | {"TERM": "xterm"}
    top = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=env)
    try:
        wait_until(lambda: shows(b"\x1b[?1049h"))
        with Coordinator(dsn) as co:
            co.enqueue("embed")
        wait_until(lambda: shows(b"no live worker"))
        os.write(ours, b"q")
        wait_until(lambda: shows(b"\x1b[?1049l"))
        assert top.wait(30) == 0
        assert termios.tcgetattr(theirs) == settings
    finally:
        top.kill()
        os.close(ours)
        os.close(theirs)
