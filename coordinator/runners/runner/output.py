"""What this process and its children print during a job. A runner has one job at a time."""

import os

from coordinator.process.output import Tee, flush_output
from coordinator.worker.job.attempt import Attempt

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
# For what native code prints while it holds the GIL, when nothing here can read.
_PIPE_BYTES = 1 << 20


class OutputCapture:
    """Takes over descriptors 1 and 2 until it is closed. All still reaches where they led."""

    def __init__(self, attempt: Attempt) -> None:
        flush_output()
        self._tee = Tee(*_DESCRIPTORS, room=_PIPE_BYTES)
        self._attempt = attempt
        self._tee.sink = self._keep
        attempt.drain_streams = self._drain
        for name, number in _DESCRIPTORS.items():
            os.dup2(self._tee.writers[name], number)
            os.close(self._tee.writers[name])

    def close(self) -> None:
        flush_output()
        self.restore()
        self._tee.close()

    def restore(self) -> None:
        for name, number in _DESCRIPTORS.items():
            os.dup2(self._tee.originals[name], number)

    def _keep(self, stream: str, data: bytes) -> None:
        output = self._attempt.output
        if not (output and output.exact):  # a batch's line has pipes of its own
            self._attempt.print(stream, data)

    def _drain(self) -> None:
        flush_output()
        self._tee.drain()
