"""Finding PostgreSQL's programs on this machine, or else fetching them."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from coordinator.db.embedded.account import Account
from coordinator.errors import ConfigurationError

SUPPORTED = range(15, 19)
# Where packages put the server, mostly off the PATH. Relative to the root folder.
_USUAL_PLACES = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "usr/libexec/postgresql*",
    "usr/local/pgsql/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
    "Applications/Postgres.app/Contents/Versions/*/bin",
)


def find_binaries(account: Account, downloads: Path, major: int | None = None) -> Path:
    """Return a folder of programs that the account can run: of `major`, or else the newest."""
    if setting := os.environ.get("COORDINATOR_POSTGRES_BIN"):
        chosen = Path(setting).expanduser().absolute()
        found = _major_of(chosen, account)
        if found is None or found < SUPPORTED[0]:
            raise ConfigurationError(
                f"COORDINATOR_POSTGRES_BIN={setting} must hold postgres, initdb and pg_ctl of "
                f"PostgreSQL {SUPPORTED[0]} or later, which user {account.uid} can run"
            )
        if major in (None, found):
            return chosen
    installed = {_major_of(folder, account): folder for folder in _installed_folders()}
    for wanted in [major] if major else reversed(SUPPORTED):
        if wanted in installed:
            return installed[wanted]
    major = major or SUPPORTED[-1]
    return download(downloads / f"postgresql-{major}", major)


def download(prefix: Path, major: int) -> Path:
    """Install conda-forge's build in `prefix` unless it is there, and return its programs."""
    complete = prefix / ".complete"
    if not complete.exists():
        sys.stderr.write(f"coordinator: downloading PostgreSQL {major} from conda-forge, once\n")
        shutil.rmtree(prefix, ignore_errors=True)
        # In a child, since the installer leaves native threads behind that a fork would break.
        result = subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("conda.py"), prefix, str(major)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            umask=0o022,  # under root, another user runs these files
            check=False,
        )
        if result.returncode != 0:
            raise ConfigurationError(
                f"cannot download PostgreSQL {major} ({' '.join(result.stderr.split())}): "
                "install it, or set COORDINATOR_DSN"
            )
        complete.touch()
    return prefix / "bin"


def _installed_folders() -> Iterator[Path]:
    """Yield the candidates, the most preferred last."""
    for pattern in _USUAL_PLACES:
        yield from Path("/").glob(pattern)
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent


def _major_of(folder: Path, account: Account) -> int | None:
    try:
        if not all((folder / name).is_file() for name in ("initdb", "pg_ctl")):
            return None
        output = account.run([folder / "postgres", "--version"]).stdout
    except OSError:
        return None
    match = re.search(r"\(PostgreSQL\) (\d+)", output)
    return int(match[1]) if match else None
