"""A cap on memory and processor time, which unlike the clock's does not depend on other work."""

import contextlib
import re
import threading
from pathlib import Path

import psutil

MEMORY = 400 * 10**6
SECONDS = 20


def _use(process):
    """Processor time, and resident memory apart from the server's shared buffers."""
    status = Path(f"/proc/{process.pid}/status")
    if status.exists():
        memory = int(re.search(r"RssAnon:\s*(\d+)", status.read_text())[1]) * 1024
    else:
        memory = process.memory_info().rss
    return sum(process.cpu_times()[:2]), memory


@contextlib.contextmanager
def capped(conn=None, seconds=SECONDS):
    """Caps this process, and the backends of the connection's database if it is local."""
    processes = [psutil.Process()]
    if conn and conn.info.host.startswith("/"):
        backends = """select pid from pg_stat_activity
            where datname = current_database() and backend_type = 'client backend'"""
        processes += [psutil.Process(pid) for (pid,) in conn.execute(backends)]
    before = {process: _use(process) for process in processes}
    peaks, done = dict(before), threading.Event()

    def look():
        for process, (_, most) in peaks.items():
            with contextlib.suppress(psutil.Error, OSError, TypeError):  # it has ended
                spent, memory = _use(process)
                peaks[process] = spent, max(most, memory)

    def watch():
        while not done.wait(0.02):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    look()
    for process, (spent, memory) in peaks.items():
        assert spent - before[process][0] < seconds, f"{process} took too long"
        assert memory - before[process][1] < MEMORY, f"{process} took too much memory"
