"""Every module here is found by itself, and lists what it measures in WORKLOADS."""

import importlib
import pkgutil

from benchmarks.harness import Workload


def discover() -> dict[str, Workload]:
    modules = (
        importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)
    )
    return {workload.name: workload for module in modules for workload in module.WORKLOADS}
