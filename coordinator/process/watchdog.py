"""The processes that stand between coordinator and a supervised command.

    holder ── launcher ── watchdog ── command ── its children

The holder (`coordinator run`, a shell worker or a host's agent) starts this file once, as the
launcher, which forks a watchdog for each command. That kills everything below it when the holder's
socket closes or the lease's deadline passes, so neither a killed nor a frozen holder leaves work
running in a slot that it has lost. `supervision.py` is the holder's side.

This file runs under `python -I -S`, so that it starts in a few milliseconds and forks cheaply. It
may import only the standard library. Every signal but SIGCHLD stays blocked.
"""
# ruff: noqa: PTH123, PTH208 (pathlib is slow to import)

import ctypes
import errno
import marshal
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NoReturn

LAUNCH = 0  # any other byte sent to the launcher asks whether it has received that signal
LINGER = 2.0  # seconds for a command's leftovers, such as the gzip in `> >(gzip)`, to finish

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def encode(message: Any) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(4) + body


def receive(channel: socket.socket) -> Any:
    """The next message, or None once the other side is gone."""
    try:
        size = int.from_bytes(channel.recv(4, socket.MSG_WAITALL))
        return marshal.loads(channel.recv(size, socket.MSG_WAITALL)) if size else None
    except (OSError, EOFError):
        return None


def hide_this_process() -> None:
    """Keep other processes of this user from reading its environment and memory, on Linux."""
    _prctl(_PR_SET_DUMPABLE, 0)


def _launch_until_holder_ends() -> None:
    holder = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for watchdogs
    while True:
        request, descriptors, _, _ = socket.recv_fds(holder, 1, 4)
        if not request:
            return
        if request[0] != LAUNCH:
            received = request[0] in signal.sigpending()
            if received:
                signal.sigwait({request[0]})
            holder.sendall(bytes([received]))
        elif os.fork() == 0:
            holder.detach()
            _run_watchdog(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _run_watchdog(control: int, *streams: int) -> NoReturn:
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        os.set_inheritable(control, False)
        channel = socket.socket(fileno=control)
        if settings := receive(channel):
            _Watchdog(channel, settings).watch()
    except ConnectionError:
        pass  # the holder is gone
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


class _Watchdog:
    def __init__(self, channel: socket.socket, settings: dict[str, Any]) -> None:
        self.channel = channel
        self.settings = settings
        self.holder_group = os.getpgrp()
        self.deadline: float = settings["deadline"]
        self.terminate_at = self.kill_at = float("inf")
        self.status: int | None = None
        self.expired = self.signalled = False
        self.leftovers = 0

        # Out of the holder's group, so that killing or suspending that group spares the watchdog.
        if settings["foreground"]:
            os.setpgid(0, 0)
        else:
            os.setsid()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come to us: a double fork escapes nothing
        self.child_ended, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
        self.command = os.fork()
        if self.command == 0:
            self._become_command()

    def _become_command(self) -> NoReturn:
        argv, environment = self.settings["argv"], self.settings["environment"]
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            if directory := self.settings["directory"]:
                os.chdir(directory)
        except OSError as error:
            os.write(2, f"coordinator: cannot enter {directory!r}: {error.strerror}\n".encode())
            os._exit(125)
        try:
            os.setpgid(0, self.holder_group if self.settings["foreground"] else 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            try:
                os.execvpe(argv[0], argv, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", "-c", '"$0" "$@"', *argv], environment)  # no #! line
        except OSError as error:
            os.write(2, f"coordinator: {argv[0]!r}: {error.strerror}\n".encode())
            os._exit(127 if error.errno == errno.ENOENT else 126)

    def watch(self) -> None:
        sources: list[Any] = [self.child_ended, self.channel]
        while self._reap():
            now = time.monotonic()
            due = min(self.deadline, self.terminate_at, self.kill_at)
            ready, _, _ = select.select(sources, [], [], min(max(due - now, 0), 3600))
            if self.child_ended in ready:
                os.read(self.child_ended, 4096)
            if self.channel in ready:
                if message := receive(self.channel):
                    self._handle(*message)
                else:
                    sources.remove(self.channel)
                    self.kill_at = now
            if not ready:  # read every extension before judging the deadline
                self._act_on_time()
        self.channel.sendall(encode((self.status, self.expired, self.leftovers)))

    def _handle(self, action: str, value: Any, sent_to_group: bool = False) -> None:
        if action == "extend":
            self.deadline = value
        elif action == "stop":
            if self.kill_at == float("inf"):
                self.terminate_at = 0
            self.kill_at = min(self.kill_at, time.monotonic() + value)
        elif self.status is not None:
            self._handle("stop", self.settings["grace"])
        elif not (sent_to_group and self._command_received(value)):
            _kill(self.command, value)

    def _command_received(self, number: int) -> bool:
        # A signal that reached us too was not for the group, but for our name, as from pkill.
        return os.getpgid(self.command) == self.holder_group and number not in signal.sigpending()

    def _act_on_time(self) -> None:
        now = time.monotonic()
        if now >= self.deadline:
            self.expired |= self.status is None  # a thawed holder repeats its old deadline
            self.deadline = float("inf")
            self._handle("stop", self.settings["expiry_grace"])
        if now >= self.kill_at:
            self._signal_all(signal.SIGKILL)
            self.terminate_at = float("inf")
            self.kill_at = now + 0.05  # again, for any that were being forked
        elif now >= self.terminate_at:
            self._signal_all(signal.SIGTERM, signal.SIGCONT)
            self.terminate_at = float("inf")
            self.kill_at = min(self.kill_at, now + self.settings["grace"])

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                if not self.settings["foreground"] and sys.platform != "linux":
                    self.leftovers += _kill(-self.command, signal.SIGKILL)  # orphans are not ours
                return False
            if pid == 0:
                return True
            if pid == self.command:
                self.status = os.waitstatus_to_exitcode(status)
                if self.kill_at == float("inf"):
                    self.terminate_at = time.monotonic() + (LINGER if self.status >= 0 else 0)

    def _signal_all(self, *signals: int) -> None:
        children: dict[int, list[int]] = {}
        for pid, parent in _parents():
            children.setdefault(parent, []).append(pid)
        descendants = children.pop(os.getpid(), [])
        for pid in descendants:
            descendants.extend(children.pop(pid, ()))
            for number in signals:
                _kill(pid, number)
        if self.status is not None and self.status >= 0 and not self.signalled:
            self.leftovers = len(descendants)
        self.signalled = True


def _parents() -> list[tuple[int, int]]:
    """Every process, with its parent."""
    if sys.platform != "linux":
        with os.popen("exec ps -A -o pid= -o ppid=") as listing:
            return [(int(pid), int(parent)) for pid, parent in map(str.split, listing)]
    pairs = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pairs.append((int(pid), int(stat.read().rpartition(b")")[2].split()[1])))
        except (OSError, IndexError):
            continue  # it has just ended
    return pairs


def _kill(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    _launch_until_holder_ends()
