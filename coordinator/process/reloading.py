"""Running this command in a child process, and again whenever Python files change.

The child has a session of its own, so that Ctrl-C reaches it once, through its parent.
"""

import contextlib
import importlib.util
import logging
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

from coordinator.process.forced_exit import Invocation
from coordinator.process.signals import catch_stop_signals

log = logging.getLogger("coordinator.worker")

_PIPE = "COORDINATOR_RELOAD_PIPE"  # nothing is written to it: its closing says the parent is gone
_POLL_MILLISECONDS = 100
_USAGE_ERROR = 2


def follow_parent() -> bool:
    """Whether this is such a child. If so, it stops when its parent dies, however that does."""
    if (pipe := os.environ.pop(_PIPE, None)) is None:
        return False

    def watch() -> None:
        os.read(int(pipe), 1)
        while True:  # the second one gives running jobs back
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)

    threading.Thread(target=watch, name="coordinator-reload-pipe", daemon=True).start()
    return True


def run_reloading(invocation: Invocation, directories: list[Path]) -> int:
    """Returns the exit status, once a signal or the child itself has asked to stop."""
    return _Reloader(invocation).run(directories)


class _Reloader:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._pipe, _ = os.pipe()  # the other end is open for as long as this process lives
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = threading.Event()

    def run(self, directories: list[Path]) -> int:
        catch_stop_signals(self._stop)
        try:
            self._restart_on_changes(directories)
        except BaseException:
            self._stop()
            raise
        finally:
            status = self._child.wait() if self._child else 0
        return max(status, 0)

    def _restart_on_changes(self, directories: list[Path]) -> None:
        import watchfiles

        log.info("restarting when a Python file changes in %s", ", ".join(map(str, directories)))
        stale = True
        # The first child starts only once this watches, so that no change falls between the two.
        for changes in watchfiles.watch(
            *directories,
            watch_filter=watchfiles.PythonFilter(),
            stop_event=self._stopping,
            rust_timeout=_POLL_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            for _, path in changes:
                # Python would trust it after an edit of the same length in the same second.
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(path)).unlink()
            if changes and not stale:
                log.info("%s changed: restarting", min(path for _, path in changes))
                stale = True
                self._signal_child()
            if self._child and (status := self._child.poll()) is not None:
                if not stale and status in (0, _USAGE_ERROR):
                    return
                if not stale:
                    log.warning("the worker ended with status %d: waiting for a change", status)
                self._child = None
            if stale and not self._child:
                stale = False
                self._start()

    def _start(self) -> None:
        self._child = subprocess.Popen(
            self._invocation.argv,
            cwd=self._invocation.directory,
            env=self._invocation.environment | {_PIPE: str(self._pipe)},
            pass_fds=[self._pipe],
            start_new_session=True,
        )
        if self._stopping.is_set():  # the signal came before there was a child to pass it to
            self._signal_child()

    def _stop(self, *_: object) -> None:
        self._stopping.set()
        self._signal_child()

    def _signal_child(self) -> None:
        if self._child:
            self._child.terminate()
