"""The operating system's user that runs the server. PostgreSQL refuses to run as root."""

import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from coordinator.errors import ConfigurationError


@dataclass(frozen=True)
class Account:
    uid: int
    gid: int

    @classmethod
    def for_new_cluster(cls) -> Self:
        if os.geteuid() != 0:
            return cls(os.geteuid(), os.getegid())
        for name in ("postgres", "nobody"):
            try:
                entry = pwd.getpwnam(name)
            except KeyError:
                continue
            return cls(entry.pw_uid, entry.pw_gid)
        raise ConfigurationError(
            "PostgreSQL cannot run as root, and there is no user named postgres or nobody: "
            "add one, or set COORDINATOR_DSN"
        )

    @classmethod
    def owning(cls, path: Path) -> Self:
        status = path.stat()
        return cls(status.st_uid, status.st_gid)

    def chown(self, path: Path) -> None:
        if self.uid != os.geteuid():
            os.chown(path, self.uid, self.gid, follow_symlinks=False)

    def can_enter(self, folder: Path) -> bool:
        return self.run(["/bin/sh", "-c", 'cd "$0"', folder]).returncode == 0

    def run(self, command: list[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
        """Run a program as this user, apart from the caller's terminal, pipes and secrets."""
        if self.uid != os.geteuid():
            options |= {"user": self.uid, "group": self.gid, "extra_groups": []}
        kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TZ") if name in os.environ}
        options["env"] = {"PATH": os.defpath, "LC_ALL": "C", **kept, **options.get("env", {})}
        options.setdefault("stdout", subprocess.PIPE)
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd="/",
            start_new_session=True,
            text=True,
            errors="replace",
            check=False,
            **options,
        )
