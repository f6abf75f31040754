"""Ending a handler that does not stop, as a worker does, and only then giving its job back."""

import os
import signal
import sys
from dataclasses import asdict
from typing import NoReturn

from coordinator.errors import DatabaseUnavailable
from coordinator.runners.runner.lease import GONE, JobLink, result_body
from coordinator.runners.runner.membership import Claim
from coordinator.worker.forced_end import Restart, turn_into
from coordinator.worker.handback import take_over
from coordinator.worker.outcomes import Outcome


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
        # A provisioner repeats its stop, and `exec` drops our handler but keeps this mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        turn_into(__name__, will)
    finally:
        os._exit(1)


def main() -> None:
    """What the runner's process turns into."""
    will = take_over()
    try:
        JobLink(will["url"], Claim(will["job_id"], will["lease_token"], 0)).store(will["outcome"])
    except GONE:
        pass
    except DatabaseUnavailable as error:
        sys.exit(f"coordinator: the job could not be given back, and will be recovered: {error}")
    if (restart := will["restart"]) and signal.SIGTERM not in signal.sigpending():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        Restart(**restart).run()
