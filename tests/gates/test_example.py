import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_workers_learn_an_undisclosed_rate_and_follow_it(dsn, request):
    example = request.config.rootpath / "examples" / "adaptive_rate.py"
    done = subprocess.run(
        [sys.executable, example],
        env=os.environ | {"COORDINATOR_DSN": dsn},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of it used") == 2
