"""Imported by the process from which all others are forked, so that a machine costs little."""

import gc

from coordinator.cli import dispatch, provisioner, runner, serve  # noqa: F401
from coordinator.runners.provisioner.starter import _warm_up
from tests.chaos import actors  # noqa: F401

_warm_up()
gc.freeze()
