import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

import pytest

from coordinator.cli import main


def run_inline(arguments, status=0, env=(), folder="."):
    """Run a `coordinator` command inside this process, which saves half a second."""
    __tracebackhide__ = True
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "argv", ["coordinator", *map(str, arguments)]),
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, stderr.getvalue()
    printed = stdout.detach().getvalue().decode()
    return subprocess.CompletedProcess(arguments, status, printed, stderr.getvalue())
