"""Creating, starting and stopping the embedded server, one process at a time."""

import os
import shlex
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock
from psycopg import pq

from coordinator.db.embedded.account import Account
from coordinator.db.embedded.binaries import find_binaries
from coordinator.db.embedded.layout import PORT, ROOT_HOME, Layout
from coordinator.errors import ConfigurationError

_TIMEOUT = 120  # seconds for crash recovery, or for a shutdown's checkpoint
_POLL = 0.02
_SETTINGS = {
    "listen_addresses": "",
    "port": str(PORT),
    "max_connections": "500",  # every local process connects directly
    "log_checkpoints": "off",
}


def start(cluster: Layout) -> None:
    _make_public_folder(cluster.home)
    with _lock(cluster):
        if not cluster.data.exists():
            _create(cluster)
        deadline = time.monotonic() + _TIMEOUT
        while (state := cluster.ping()) != pq.Ping.OK:
            if time.monotonic() > deadline:
                raise ConfigurationError(
                    f"the embedded server is not ready after {_TIMEOUT} s: see {cluster.log}"
                )
            if state == pq.Ping.NO_ATTEMPT:
                raise ConfigurationError(
                    "cannot connect to the embedded database: libpq refuses one of the PG* "
                    "environment variables"
                )
            if state == pq.Ping.NO_RESPONSE and postmaster(cluster) is None:
                _launch(cluster)
            elif _has_lost_its_socket(cluster):
                _shut_down(cluster)
            else:
                time.sleep(_POLL)


def stop(cluster: Layout) -> bool:
    if not cluster.data.exists():
        return False
    with _lock(cluster):
        return _shut_down(cluster)


def postmaster(cluster: Layout) -> psutil.Process | None:
    """Return the server's main process. After a crash the pid on file may be anyone's."""
    try:
        pid = (cluster.data / "postmaster.pid").read_bytes().partition(b"\n")[0]
        process = psutil.Process(int(pid))
        return process if str(cluster.data) in process.cmdline() else None
    except (FileNotFoundError, ValueError, psutil.Error):
        return None


def _shut_down(cluster: Layout) -> bool:
    process = postmaster(cluster)
    if process is None:
        return False
    with suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGINT)  # PostgreSQL's fast shutdown
    deadline = time.monotonic() + _TIMEOUT
    while postmaster(cluster) is not None:
        if time.monotonic() > deadline:
            raise ConfigurationError(
                f"the embedded server has not stopped after {_TIMEOUT} s: see {cluster.log}"
            )
        time.sleep(_POLL)
    return True


def _has_lost_its_socket(cluster: Layout) -> bool:
    """A cleaner of /tmp may take it, and a server makes its socket only at start."""
    try:
        status = (cluster.data / "postmaster.pid").read_bytes().split()[-1:]
    except FileNotFoundError:
        return False
    return status == [b"ready"] and not cluster.socket.exists()


def _lock(cluster: Layout) -> FileLock:
    return FileLock(cluster.home / "embedded.lock", mode=0o600)


def _make_public_folder(folder: Path) -> None:
    """Create a folder that, under root and whatever the umask, the server's user can enter."""
    if not folder.is_dir():
        _make_public_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        if os.geteuid() == 0:
            folder.chmod(0o755)


def _make_cluster_folder(cluster: Layout, account: Account) -> None:
    """Make the cluster's folder where the server's user can reach it."""
    home = cluster.home
    is_ours_alone = {path.name for path in home.iterdir()} == {"embedded.lock"}
    if is_ours_alone and not account.can_enter(home) and account.can_enter(home.parent):
        home.chmod(home.stat().st_mode | 0o011)  # as `mktemp -d` leaves it
    if account.can_enter(home):
        _make_public_folder(cluster.link)
        return
    _make_public_folder(ROOT_HOME)
    outside = Path(tempfile.mkdtemp(prefix="embedded-", dir=ROOT_HOME))
    outside.chmod(0o755)
    cluster.link.symlink_to(outside)


def _create(cluster: Layout) -> None:
    account = Account.for_new_cluster()
    if cluster.link.is_symlink() and not cluster.base.exists():
        raise ConfigurationError(
            f"the embedded database was in {cluster.base}, which is gone: "
            f"restore it, or remove the link {cluster.link} to start afresh"
        )
    if not cluster.link.exists():
        _make_cluster_folder(cluster, account)
    binaries = find_binaries(account, cluster.downloads or cluster.base)
    for abandoned in cluster.base.glob("initdb-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    # Made aside and renamed, so that an interrupted start never leaves half a cluster.
    draft = Path(tempfile.mkdtemp(prefix="initdb-", dir=cluster.base))
    account.chown(draft)
    # The C locale sorts alike under every build and C library, so indexes survive their updates.
    options = ["--username=postgres", "--auth-local=trust", "--auth-host=reject"]
    options += ["--encoding=UTF8", "--locale=C"]
    if cluster.settings.get("fsync") == "off":
        options.append("--no-sync")
    result = account.run([binaries / "initdb", *options, draft])
    if result.returncode != 0:
        raise ConfigurationError(f"cannot create the embedded database: {_cause(result.stdout)}")
    draft.rename(cluster.data)
    if cluster.has_socket_folder():
        cluster.socket.unlink(missing_ok=True)  # a deleted cluster's server may still answer there


def _launch(cluster: Layout) -> None:
    account = Account.owning(cluster.data)
    major = int((cluster.data / "PG_VERSION").read_text())
    binaries = find_binaries(account, cluster.downloads or cluster.base, major)
    if not cluster.has_socket_folder():
        cluster.socket_folder.mkdir(mode=0o700)
    account.chown(cluster.socket_folder)
    # PostgreSQL believes these files if their pid is in use, by whatever process. Its check of
    # shared memory still keeps a second server off the data.
    (cluster.data / "postmaster.pid").unlink(missing_ok=True)
    Path(f"{cluster.socket}.lock").unlink(missing_ok=True)

    settings = _SETTINGS | {"unix_socket_directories": str(cluster.socket_folder)}
    options = [f"--{name}={value}" for name, value in (settings | cluster.settings).items()]
    # pg_ctl builds a shell command, and quotes its own -D too weakly for an arbitrary path.
    arguments = shlex.join(["-D", str(cluster.data), *options])
    with os.fdopen(os.open(cluster.log, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "rb") as log:
        start_of_run = log.seek(0, os.SEEK_END)
        result = account.run(
            [binaries / "pg_ctl", "start", "--silent", f"--timeout={_TIMEOUT}", "-o", arguments],
            env={"PGDATA": str(cluster.data)},
            stdout=log,
        )
        if result.returncode == 0:
            return
        log.seek(start_of_run)
        output = log.read().decode(errors="replace")
    if "pre-existing shared memory block" in output:
        time.sleep(0.5)  # a crashed server's children take a moment to notice and leave
        return
    raise ConfigurationError(
        f"cannot start the embedded server: {_cause(output)}; see {cluster.log}"
    )


def _cause(output: str) -> str:
    """Pick the line that says why a PostgreSQL program failed."""
    lines = output.strip().splitlines() or ["it printed nothing"]
    causes = (line for line in lines if any(word in line for word in ("FATAL", "PANIC", "error:")))
    return " ".join(next(causes, lines[0]).split())
