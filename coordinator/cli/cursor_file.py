"""Where `coordinator feed` has got to, kept so that a crash loses nothing."""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from coordinator.errors import CoordinatorError

_FORMAT = re.compile(r"\s*+(?P<cursor>\S+)??\s*+(?:writing (?P<inode>\d+) (?P<size>\d+)\s*)?")


class CursorFile:
    """Holds a cursor, and while a page is added to an output file, that file's inode and size."""

    def __init__(self, path: Path, output: BinaryIO | None) -> None:
        self._path, self._output = path, output
        text = path.read_text("utf-8-sig") if path.exists() else ""
        if not (found := _FORMAT.fullmatch(text)):
            raise CoordinatorError(f"{path} is not a cursor file")
        self.cursor: str | None = found["cursor"]
        if output and found["size"]:  # a run was killed, and may have left part of a page
            now = os.fstat(output.fileno())
            if now.st_ino == int(found["inode"]) and now.st_size > int(found["size"]):
                output.truncate(int(found["size"]))

    def begin_page(self) -> None:
        if self._output:
            now = os.fstat(self._output.fileno())
            self._replace(f"{self.cursor or ''}\nwriting {now.st_ino} {now.st_size}\n")

    def save(self, cursor: str) -> None:
        self._replace(cursor + "\n")
        self.cursor = cursor

    def _replace(self, text: str) -> None:
        draft = self._path.with_name(f".{self._path.name}.draft")
        with draft.open("wb") as file:
            write_to_disk(file, text.encode())
        draft.replace(self._path)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def cursor_file_at(path: Path, output: BinaryIO | None) -> Iterator[CursorFile]:
    path = path.resolve()
    with path.with_name(path.name + ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CoordinatorError(f"another feed is using {path}") from None
        yield CursorFile(path, output)


def write_to_disk(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        os.fsync(file.fileno())
