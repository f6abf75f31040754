"""Around a job, Django's connections get the care that Django gives them around a request.

They belong to the thread that opened them. Django is never imported from here first.
"""

import logging
import sys

log = logging.getLogger("coordinator.worker")


def in_use() -> bool:
    if "django.db" not in sys.modules:
        return False
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings is not None and bool(settings.configured)


def close_stale(*, before_job: bool, own_thread: bool = True, others_run: bool = False) -> None:
    """Close this thread's connections that are broken or too old.

    A thread that is not the job's own may be inside someone else's transaction. While other jobs
    use it, one of them may have a cursor open, so age is no reason to close.
    """
    from django.db import connections  # type: ignore[import-untyped]

    for connection in connections.all(initialized_only=True):
        if connection.connection is None or connection.allow_thread_sharing:
            continue
        try:
            if connection.in_atomic_block:
                if own_thread:  # left open, it would swallow the writes of every later job
                    del connections[connection.alias]
                    connection.close()
                continue
            if not others_run:
                connection.close_if_unusable_or_obsolete()
            # Django itself would find a connection that was cut while idle by failing the job.
            if before_job and connection.connection is not None and not connection.is_usable():
                connection.close()
        except Exception as error:
            log.warning("Django's connection %s was not closed: %s", connection.alias, error)
