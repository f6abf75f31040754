"""Tasks that fail in a child process, which must be able to import them."""

import os
import threading
import time

from coordinator import Coordinator

co = Coordinator()


class Refused(Exception):
    """Pickle can neither write its lock nor call its `__init__`."""

    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status, self.lock = status, threading.Lock()


def refuse():
    try:
        open("/nowhere")  # noqa: PTH123, SIM115
    except OSError as error:
        raise Refused(status=403) from error


def local():
    class Unheard(KeyError):
        pass

    raise Unheard("of")


def group():
    raise ExceptionGroup("both", [TimeoutError("slow"), Refused(status=500)])


def again():
    raise TimeoutError("slow")


def crash():
    os._exit(3)


def hang():
    time.sleep(600)


@co.task(process=True, retry_on=TimeoutError, max_attempts=2, backoff=0)
def fail(how: str) -> None:
    globals()[how]()


@co.task(process=True)
def pair() -> tuple[int, set[str]]:
    return 1, {"a"}
