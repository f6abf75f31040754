"""What handlers print and log reaches their own job's output, and still the worker's streams."""

import asyncio
import logging
import os
import select
import signal
import subprocess
import sys
import threading

import pytest

from coordinator import Coordinator

PROGRAM = """
import logging, os, signal, subprocess, coordinator
co = coordinator.Coordinator()
quiet = logging.getLogger("quiet")
quiet.propagate = False
quiet.addHandler(logging.NullHandler())

@co.task(process=True, max_attempts=1)
def apart(n):
    print("printed", n)
    subprocess.run(["echo", "started", str(n)])
    logging.warning("shown %d", n)
    quiet.warning("hidden %d", n)
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)  # to cut the next write short
    quiet.warning("#" * 1_000_000)
    signal.setitimer(signal.ITIMER_REAL, 0)
    if n == 2:
        os.write(2, b"last words\\n")
        os._exit(3)
"""


def text(job, stream):
    return "".join(chunk for chunk in job.logs() if chunk.stream == stream)


def test_jobs_that_run_at_once_each_get_their_own(co, working, capsysbinary, sql):
    log = logging.Logger("app")  # noqa: LOG001 (no other test sees it)
    log.addHandler(logging.StreamHandler())  # made before the worker, as an application's is
    to_file = logging.Logger("audit")  # noqa: LOG001 (no other test sees it)
    to_file.addHandler(logging.NullHandler())
    threads, coroutines = threading.Barrier(2), asyncio.Barrier(2)

    @co.task(max_attempts=1)
    def plain(n):
        print("begins", n, end=" ")
        threads.wait(30)
        sys.stdout.buffer.write(b"\xff%d\n" % n if n else b"")
        log.warning("logged %d", n)
        to_file.warning("audited %d", n)
        return 1 / n

    @co.task
    async def concurrent(n):
        print("begins", n)
        await coroutines.wait()
        await asyncio.to_thread(print, "ends", n)

    @co.task
    def silent():
        pass

    jobs = [task.enqueue(n) for task in (plain, concurrent) for n in (0, 1)]
    silent.enqueue()
    with working(until_empty=True):
        co.jobs(jobs).results(30, return_exceptions=True)
    assert [text(job, "stdout") for job in jobs] == [
        "begins 0 ",
        "begins 1 \\xff1\n",
        "begins 0\nends 0\n",
        "begins 1\nends 1\n",
    ]
    logged, audited, traceback, *_, last = text(jobs[0], "stderr").splitlines()
    assert (logged, traceback) == ("logged 0", "Traceback (most recent call last):")
    assert audited.endswith("WARNING audit: audited 0")
    assert last == "ZeroDivisionError: division by zero"
    stored = sql.execute("select distinct id from coordinator._output_stream order by id")
    assert [row.id for row in stored] == [job.id for job in jobs]
    shown = capsysbinary.readouterr()
    assert (shown.out.count(b"begins"), shown.err.count(b"logged")) == (4, 2)
    assert b"audited" not in shown.err


def test_secrets_are_masked_and_a_flood_keeps_its_end(co, working, capsysbinary):
    token = "co_op_" + "a" * 43

    @co.task
    def leaks():
        print(f"{token} postgresql://app:hunter2@db/app")

    @co.task
    def floods():
        print("é" * (9 << 20) + "the end")

    with working():
        leaked, flood = leaks.enqueue(), floods.enqueue()
        assert (
            "".join(leaked.logs(follow=True))
            == f"co_op_{'*' * 43} postgresql://app:*******@db/app\n"
        )
        flood.wait(60)
    chunks = [*flood.logs()]
    assert set("".join(chunks).removesuffix("the end\n")) == {"é"}
    kept = sum(len(chunk.data) for chunk in chunks)
    assert 15 << 20 < kept < 16 << 20
    assert chunks[0].dropped == (18 << 20) + len("the end\n") - kept


@pytest.mark.slow
def test_a_handlers_own_process_is_heard_to_its_last_words(dsn, tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    with Coordinator(dsn) as co:
        jobs = [co.enqueue("apart", {"n": n}) for n in range(3)]
        command = [sys.executable, "-m", "coordinator", "worker", "app:co", "--until-empty", "-c2"]
        env = os.environ | {"COORDINATOR_DSN": dsn}
        worker = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        for n, job in enumerate(jobs):
            assert text(job, "stdout") == f"printed {n}\nstarted {n}\n"
            errors = text(job, "stderr")
            assert (errors.count("shown"), errors.count(f"hidden {n}")) == (1, 1)
            assert errors.count("#") == 1_000_000
        assert "last words\n" in errors
        assert errors.endswith("the child process exited with status 3\n")
    assert (worker.stdout.count("printed"), worker.stderr.count("shown")) == (3, 3)
    assert "hidden" not in worker.stderr


def read_after_ctrl_z(command, **options):
    """What it prints, if it is stopped and continued in the middle of a long write."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
        select.select([process.stdout], [], [], 60)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        process.send_signal(signal.SIGCONT)
        return process.stdout.read()


@pytest.mark.slow
def test_unbuffered_output_is_whole_after_a_signal(co, dsn):
    job = co.enqueue("long")
    env = os.environ | {"COORDINATOR_DSN": dsn, "PYTHONUNBUFFERED": "1"}
    program = """
import coordinator
co = coordinator.Coordinator()
co.task(name="long")(lambda: print("€" * 500_000))
co.work(until_empty=True)
"""
    for arguments in (["-c", program], ["-m", "coordinator", "logs", str(job.id)]):
        printed = read_after_ctrl_z([sys.executable, *arguments], env=env)
        assert (len(printed), set(printed.decode())) == (1_500_001, {"€", "\n"}), arguments
