import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_main_job_survives_a_killed_worker_on_the_embedded_database(embedded_home, request):
    example = request.config.rootpath / "examples" / "compress_stdlib.py"
    command = [sys.executable, example, "--modules", "40", "--lease", "3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    assert "using the embedded database" in done.stderr
    assert "40 lines, 40 completed" in done.stderr
    assert "All 40 archives unpack" in done.stdout
    assert re.search(r"1 +interrupted .*lease expired; retried.*\n.* 2 +completed", done.stdout)
