"""The distribution works once installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.db.schema import migration
from tests.support import missing

pytestmark = [pytest.mark.network, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]
NOBODY = 65534


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def pip(*arguments):
    run(sys.executable, "-m", "pip", *arguments, umask=0o022)


@pytest.fixture
def repository(tmp_path):
    """A git repository of the checkout as it is now, with any changes not yet committed."""
    listing = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=CHECKOUT).stdout
    copy = tmp_path / "repository"
    for name in listing.split("\0"):
        if (CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return copy


def install(requirement, folder, python=sys.executable):
    run(python, "-m", "venv", "--without-pip", folder / "venv", umask=0o022)
    pip("--python", folder / "venv/bin/python", "install", "--no-compile", requirement)
    return folder / "venv/bin/coordinator"


def check_batch(coordinator, folder, **user):
    """Run a batch on a new embedded database, with nothing of the checkout in reach."""
    home = folder / "user"
    home.mkdir()
    if user:
        os.chown(home, user["user"], user["group"])
    (home / "lines.txt").write_text("".join(f"echo $((6 * {n})) > {n}.out\n" for n in range(5)))
    environment = {
        "PATH": os.defpath,
        "HOME": str(home),
        "COORDINATOR_HOME": str(home / "coordinator"),
        "COORDINATOR_POSTGRES_BIN": os.environ["COORDINATOR_POSTGRES_BIN"],
    }
    options = {"cwd": home, "env": environment, "stdin": subprocess.DEVNULL, **user}
    arguments = ["lines.txt", "--resource", "cpu", "--capacity", "2", "--workers", "2"]
    result = run(coordinator, "batch", *arguments, **options)
    assert "using the embedded database" in result.stderr
    assert [int((home / f"{n}.out").read_text()) for n in range(5)] == [0, 6, 12, 18, 24]
    assert run(coordinator, "db", "sql", **options).stdout == migration.script()
    assert "Stopped" in run(coordinator, "db", "stop", **options).stdout


def test_installed_from_a_git_url(repository, open_folder):
    check_batch(install(f"git+{repository.as_uri()}", open_folder), open_folder)


def test_installed_from_a_wheel_and_run_by_an_ordinary_user(repository, open_folder, tmp_path):
    pip("wheel", "--no-deps", "--wheel-dir", tmp_path, repository)
    [wheel] = tmp_path.glob("pg_coordinator-*.whl")
    if os.geteuid() != 0:
        check_batch(install(wheel, open_folder), open_folder)
        return
    python = "/usr/bin/python3"  # ours may be in root's home
    recent = "import sys; sys.exit(sys.version_info < (3, 11))"
    if not Path(python).exists() or subprocess.run([python, "-c", recent]).returncode:
        missing(f"{python} is not Python 3.11 or later")
    coordinator = install(wheel, open_folder, python)
    check_batch(coordinator, open_folder, user=NOBODY, group=NOBODY, extra_groups=[])
