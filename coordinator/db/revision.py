"""Turns `alembic/versions/NNNN_*.sql` into the names that Alembic expects of a revision."""

from collections.abc import Callable
from pathlib import Path

from alembic import context


def revision_id(version: int) -> str:
    return f"{version:04}"


def from_sql(module_file: str) -> tuple[str, str | None, Callable[[], None]]:
    """Return `revision`, `down_revision` and `upgrade` for the SQL files beside a module."""
    module = Path(module_file)
    version = int(module.name[:4])

    def upgrade() -> None:
        # Not op.execute, which reads colons and percent signs as placeholders.
        run = context.config.attributes["run"]
        for path in sorted(module.parent.glob(f"{revision_id(version)}_*.sql")):
            run(f"alembic/versions/{path.name}", path.read_text(encoding="utf-8"))

    return revision_id(version), revision_id(version - 1) if version > 1 else None, upgrade
