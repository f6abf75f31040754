"""Where the embedded cluster lives, and whether it is up: all that is needed once it runs."""

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path
from psycopg import pq

from coordinator.errors import ConfigurationError

PORT = 5432  # only names the socket file: the server opens no TCP port
ROOT_HOME = Path("/var/lib/coordinator")  # root's own home is closed to the server's user
_SOCKET = f".s.PGSQL.{PORT}"
_MAX_SOCKET_PATH = 103  # macOS's limit; Linux allows 107


def default_home() -> Path:
    if setting := os.environ.get("COORDINATOR_HOME"):
        return Path(setting).expanduser()
    return ROOT_HOME if os.geteuid() == 0 else user_data_path("coordinator")


class Layout:
    def __init__(
        self,
        home: Path | None = None,
        settings: Mapping[str, str] | None = None,
        downloads: Path | None = None,
    ) -> None:
        self.home = (home or default_home()).resolve()
        self.settings = dict(settings or {})
        self.downloads = downloads
        """Where PostgreSQL is kept if it has to be fetched. None: beside the cluster."""

    @property
    def link(self) -> Path:
        """The cluster's folder or, where the server's user cannot enter the home, a link to it."""
        return self.home / "embedded"

    @property
    def base(self) -> Path:
        return self.link.resolve()

    @property
    def data(self) -> Path:
        return self.base / "data"

    @property
    def log(self) -> Path:
        return self.base / "server.log"

    @property
    def socket_folder(self) -> Path:
        """The same for every process and after every restart, so $TMPDIR plays no part."""
        folder = self.base / "socket"
        fits = len(os.fsencode(folder / _SOCKET)) <= _MAX_SOCKET_PATH
        if fits and re.fullmatch(r"[\w ./+-]+", str(folder), re.ASCII):
            return folder
        return Path("/tmp", "coordinator-" + hashlib.sha256(os.fsencode(folder)).hexdigest()[:16])

    @property
    def socket(self) -> Path:
        return self.socket_folder / _SOCKET

    @property
    def dsn(self) -> str:
        dsn = f"postgresql://postgres@/postgres?host={quote(str(self.socket_folder))}&port={PORT}"
        # An address from the environment would win over the socket, and reach another server.
        return f"{dsn}&hostaddr=" if os.environ.keys() & {"PGHOSTADDR", "PGSERVICE"} else dsn

    def ping(self) -> pq.Ping:
        if not (self.data.exists() and self.has_socket_folder()):
            return pq.Ping.NO_RESPONSE
        return pq.Ping(pq.PGconn.ping(f"{self.dsn}&connect_timeout=10".encode()))

    def has_socket_folder(self) -> bool:
        """The folder's permissions are the only authentication, so refuse one that is not ours."""
        owner = self.data.stat().st_uid
        if os.geteuid() not in (0, owner):
            raise ConfigurationError(
                f"the embedded database in {self.home} belongs to user {owner}: "
                "set COORDINATOR_HOME to a folder of your own, or set COORDINATOR_DSN"
            )
        try:
            status = self.socket_folder.lstat()
        except FileNotFoundError:
            return False
        ours = status.st_uid in (owner, os.geteuid())
        if not (ours and stat.S_ISDIR(status.st_mode)) or status.st_mode & 0o077:
            raise ConfigurationError(
                f"{self.socket_folder} is for the embedded database's socket, and must be a "
                f"folder that only user {owner} can enter: remove it, or set its mode to 700"
            )
        return True
