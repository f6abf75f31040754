"""How a child process, which is a fresh interpreter, loads the worker's program and tasks."""

import functools
import importlib
import inspect
import logging
import multiprocessing
import multiprocessing.spawn
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from coordinator.errors import ConfigurationError
from coordinator.worker.tasks.task import Task

log = logging.getLogger("coordinator.worker")

# Set in a child while it imports the program. A script that started a worker then would multiply.
importing = threading.Event()

_GUARD = re.compile(r"\bif\b.*\b__name__\b")


class Program(NamedTuple):
    """What the worker had loaded before its task: that is where hooks and settings are made."""

    argv: tuple[str, ...]
    main: tuple[str, str] | None  # an entry for `multiprocessing.spawn.prepare`
    module: str | None
    hook_modules: tuple[str, ...]
    logging: tuple[Callable[[Any], None], Any] | None
    django: bool
    start_method: str | None
    sandbox: tuple[str, str] | None


class Location(NamedTuple):
    program: Program
    module: str
    attribute: str


def locate(task: Task[..., Any]) -> Location:
    # A function may have been made a task in another module than its own.
    for name in [task.function.__module__, *sys.modules]:
        if name != "__mp_main__" and (name != "__main__" or _main_entry()):
            for attribute, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
                if value is task:
                    return Location(_program(task, in_main=name == "__main__"), name, attribute)
    raise ConfigurationError(
        f"task {task.name!r} cannot run in a child process, which must import it: "
        "declare it at the top level of a module or script file"
    )


def load(location: Location) -> Task[..., Any]:
    """In the child."""
    importing.set()
    _load_program(location.program)
    task: Task[..., Any] = getattr(importlib.import_module(location.module), location.attribute)
    importing.clear()
    if (sandbox := location.program.sandbox) and not task._setup.sandbox:
        task._setup.enter_sandbox(*sandbox)
    if location.program.start_method:  # last, since a module may set it too, and only once
        multiprocessing.set_start_method(location.program.start_method, force=True)
    return task


def _program(task: Task[..., Any], *, in_main: bool) -> Program:
    module, main = task._setup.module, _main_entry()
    if not in_main and (module or not _main_can_be_imported()):
        main = None
    elif main is None:  # a package's `__main__.py`
        module = getattr(sys.modules["__main__"].__spec__, "name", None)
    hooks = {getattr(hook, "__module__", None) for hook in task._setup.hooks.child_startup}
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return Program(
        tuple(sys.argv),
        main,
        module,
        tuple(name for name in list(sys.modules) if name in hooks and name != "__main__"),
        logging=task._setup.logging,
        django=bool(apps and apps.ready),
        start_method=multiprocessing.get_start_method(allow_none=True),
        sandbox=task._setup.sandbox,
    )


def _main_entry() -> tuple[str, str] | None:
    main = sys.modules["__main__"]
    spec, path = getattr(main, "__spec__", None), getattr(main, "__file__", None)
    if spec and not spec.name.endswith("__main__"):
        return "init_main_from_name", spec.name
    if not spec and path and Path(path).is_file():
        return "init_main_from_path", str(Path(path).absolute())
    return None


@functools.cache
def _main_can_be_imported() -> bool:
    """A script that never asks whether it is the main one would do all of its work again."""
    try:
        source = inspect.getsource(sys.modules["__main__"])
    except (OSError, TypeError):  # it is no file
        return False
    if not (guarded := bool(_GUARD.search(source))):
        log.warning(
            "child processes do not load %s, and so lack what it sets up:"
            ' put its call of work() under `if __name__ == "__main__":`',
            sys.argv[0],
        )
    return guarded


@functools.cache
def _load_program(program: Program) -> None:
    sys.argv = list(program.argv)
    if program.main:
        multiprocessing.spawn.prepare(dict([program.main]))
    if program.module:
        importlib.import_module(program.module)
    if program.django:
        _set_up_django()
    for name in program.hook_modules:
        importlib.import_module(name)
    if program.logging:
        start_logging, level = program.logging
        start_logging(level)


def _set_up_django() -> None:
    """Under `manage.py` no module does this when it is imported."""
    import django  # type: ignore[import-untyped]
    from django.apps import apps  # type: ignore[import-untyped]

    if not apps.ready and os.environ.get("DJANGO_SETTINGS_MODULE"):
        django.setup()
