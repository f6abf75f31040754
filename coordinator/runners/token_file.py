"""A token that may be rotated while its process runs."""

import contextlib
from pathlib import Path


class TokenFile:
    def __init__(self, path: Path | None, inherited: str) -> None:
        self.secret = (path.read_text("utf-8-sig") if path else inherited).strip()
        self.path = path.absolute() if path and path.is_file() else None
        """None if there is nothing to read again, as with a pipe."""

    def reread(self) -> str:
        """A file that is being replaced is missing or empty for a moment: the last secret stays."""
        with contextlib.suppress(OSError, UnicodeError):
            if self.path and (text := self.path.read_text("utf-8-sig").strip()):
                self.secret = text if text.isascii() and text.isprintable() else self.secret
        return self.secret
