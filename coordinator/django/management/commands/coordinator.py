"""`manage.py coordinator …`: our commands, on the project's database and with its tasks."""

import argparse
import contextlib
import os
import sys
from typing import Any
from unittest import mock

from django.core.management.base import BaseCommand, CommandError

from coordinator.cli import COMMANDS
from coordinator.cli.dispatch import run_command
from coordinator.django import database
from coordinator.django.conf import APP, config

_TARGET = {"target": f"{APP}:co"}


class Command(BaseCommand):
    help = "Run a command of coordinator, such as worker or status."
    requires_system_checks = ()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def print_help(self, program: str, subcommand: str) -> None:
        self._run(["--help"])

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's own parser would take --help, --version and abbreviations for itself."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")  # both have had their effect by now
        parser.add_argument("--pythonpath")
        parser.add_argument("--skip-checks", action="store_true")
        end = argv.index("--") if "--" in argv else len(argv)
        django_flags, args = parser.parse_known_args(argv[2:end])
        if args[:1] == ["worker"] and not django_flags.skip_checks:
            try:
                self.check()
            except CommandError as error:
                sys.exit(str(error))
        sys.exit(self._run([*args, *argv[end:]]))

    def handle(self, *args: str, **options: Any) -> None:
        """For `call_command`."""
        with (
            mock.patch.object(sys, "argv", ["manage.py", "coordinator", *args]),  # `run` reads it
            contextlib.redirect_stdout(options.get("stdout") or sys.stdout),
            contextlib.redirect_stderr(options.get("stderr") or sys.stderr),
        ):
            status = self._run(list(args))
        if status:
            raise CommandError(f"coordinator ended with status {status}", returncode=status)

    def _run(self, args: list[str]) -> int:
        # For `db`, and for the processes that commands start.
        place = {"COORDINATOR_DSN": database.dsn(), "COORDINATOR_SCHEMA": config().schema}
        with mock.patch.dict(os.environ, place):
            return run_command(
                COMMANDS,
                "manage.py coordinator",
                args,
                defaults={"worker": _TARGET, "runner": _TARGET},
                database_from="Django's settings",
            )
