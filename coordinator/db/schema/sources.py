"""The files that make up the schema: `sql/` for code and `alembic/` for tables."""

import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

DEFAULT_SCHEMA = "coordinator"
_SIGNATURE = re.compile(r"replace function ([a-z]\w*)\((.*?)\)\s*(?:returns|language)\b", re.DOTALL)


@dataclass(frozen=True)
class Sources:
    """One release's schema, in a folder that holds `sql/` and `alembic/`."""

    root: Path

    @property
    def alembic(self) -> Path:
        return self.root / "alembic"

    @cached_property
    def version(self) -> int:
        """The last revision's number. A release that changes only `sql/` adds an empty one."""
        return max(int(path.name[:4]) for path in self.alembic.glob("versions/[0-9]*.py"))

    @cached_property
    def code(self) -> dict[str, str]:
        """The text of each file of functions and views, by name, in the order of installation."""
        names = (self.root / "sql/order.txt").read_text(encoding="utf-8").split()
        paths = [f"sql/{name}" for name in names]
        return {path: (self.root / path).read_text(encoding="utf-8") for path in paths}

    @cached_property
    def interval_arguments(self) -> dict[str, list[str]]:
        """The names of each public function's arguments of the type `interval`."""
        signatures = _SIGNATURE.findall("".join(self.code.values()))
        return {name: re.findall(r"(\w+) interval\b", arguments) for name, arguments in signatures}

    @cached_property
    def digest(self) -> str:
        """Tells apart two states of `sql/` under one version, as happens between releases."""
        return "sha256:" + hashlib.sha256("\0".join(self.code.values()).encode()).hexdigest()


_PACKAGE = Path(__file__).parents[2]
_IN_WHEEL = _PACKAGE / "_schema"
BUNDLED = Sources(_IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent)
