"""A runner has typed results, aliases and reports of failures, as a worker does."""

import pytest

from tests.support import wait_until

APP = """
from datetime import date
from coordinator import Coordinator, Failure, current_job
co = Coordinator()

@co.task(aliases=["old_day"])
def day(year: int) -> date:
    return date(year, 1, 2)

@co.task(labels=["linux"])
def alert(failure: Failure):
    print("alerted of", failure.id, failure.attempt)

@co.task(retry_on=KeyError, backoff=0, on_failure=alert, process=True)
def fail(error: str):
    current_job().suspend("so that it is an attempt ahead of its count", 0.2)
    raise {"retried": KeyError, "other": ValueError}[error]

@co.after_job
def note(job, outcome):
    if outcome.exception:
        print("heard", job.id, type(outcome.exception).__name__, outcome.final)
"""


@pytest.mark.slow
def test_results_aliases_and_failures(yard):
    (yard.folder / "app.py").write_text(APP)
    token = yard.token("runner")
    runner = yard.start("runner", "app.py", "-l", "linux", COORDINATOR_API_TOKEN=token)
    assert yard.enqueue("old_day", year=2030).result(60) == "2030-01-02"

    newer = yard.enqueue("day", options={"deploy_wait": 0.1}, year=2030, month=5)
    assert (newer.wait(60).cause, newer.wait().attempt) == ("not_understood", 2)

    retried = yard.enqueue("fail", options={"max_attempts": 2}, error="retried")
    other = yard.enqueue("fail", error="other")
    yard.co.jobs([retried, other]).results(90, return_exceptions=True)
    wait_until(lambda: runner.log().count("alerted of") == 2, 60)
    lines = runner.log().splitlines()
    assert sorted(line for line in lines if line.startswith("heard")) == sorted(
        [
            *(f"heard {newer.id} NotUnderstood {final}" for final in (False, True)),
            *(f"heard {retried.id} KeyError {final}" for final in (False, True)),
            f"heard {other.id} ValueError True",
        ]
    )
    assert sum(" ERROR " in line for line in lines) == 3
