"""Ending a handler that does not stop, as a worker does, and only then giving its job back."""

import json
import os
import signal
import sys
import tempfile
from dataclasses import asdict
from typing import NoReturn

from coordinator.errors import DatabaseUnavailable
from coordinator.runners.runner.lease import GONE, JobLink, result_body
from coordinator.runners.runner.membership import Claim
from coordinator.worker.forced_end import Restart
from coordinator.worker.handback import _kill_what_jobs_started
from coordinator.worker.outcomes import Outcome

_BOOT = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as f; f.hand_back()"


def end_process(link: JobLink, outcome: Outcome, restart: Restart, *, again: bool) -> NoReturn:
    """`exec` ends the handler's thread, so the job's next attempt cannot start beside it."""
    try:
        will = {
            "url": link.session.url,
            "job_id": link.claim.job_id,
            "lease_token": link.session.token,
            "outcome": result_body(outcome),
            "spared": restart.spared,
            "restart": asdict(restart) if again else None,
        }
        with tempfile.TemporaryFile("w+") as file:  # nameless, since it holds tokens
            json.dump(will, file)
            file.seek(0)
            os.set_inheritable(file.fileno(), True)
            # A provisioner repeats its stop, and `exec` drops our handler but keeps this mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            arguments = [str(file.fileno()), *map(str, sys.path)]
            os.execv(sys.executable, [sys.executable, "-c", _BOOT, *arguments])
    finally:
        os._exit(1)


def hand_back() -> None:
    """What the runner's process turns into."""
    with os.fdopen(int(sys.argv[1])) as file:
        will = json.load(file)
    _kill_what_jobs_started(will["spared"])
    try:
        JobLink(will["url"], Claim(will["job_id"], will["lease_token"], 0)).store(will["outcome"])
    except GONE:
        pass
    except DatabaseUnavailable as error:
        sys.exit(f"coordinator: the job could not be given back, and will be recovered: {error}")
    if (restart := will["restart"]) and signal.SIGTERM not in signal.sigpending():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        os.chdir(restart["directory"])
        os.execve(sys.executable, restart["argv"], restart["environment"])
