"""Compress and checksum Python's standard library with `coordinator batch`, and survive a kill.

Four worker processes share two slots. One of them is killed with SIGKILL in the middle of a job.
Every line still completes, and the history shows the interrupted attempt.

    python examples/compress_stdlib.py [--modules N]
"""

import argparse
import gzip
import hashlib
import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

COORDINATOR = [sys.executable, "-m", "coordinator"]
STDLIB = Path(sysconfig.get_path("stdlib"))
CHECKSUM = "sha256sum" if shutil.which("sha256sum") else "shasum -a 256"
NOT_MODULES = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def standard_modules() -> list[Path]:
    found = (path.relative_to(STDLIB) for path in STDLIB.rglob("*.py"))
    return sorted(path for path in found if NOT_MODULES.isdisjoint(path.parts))


def archive_name(module: Path) -> str:
    return ".".join(module.parts) + ".gz"


def write_jobs(modules: list[Path], directory: Path) -> None:
    doomed = modules[len(modules) // 4]
    with (directory / "jobs.txt").open("w") as jobs:
        for module in modules:
            source, archive = shlex.quote(str(STDLIB / module)), shlex.quote(archive_name(module))
            steps = [f"gzip -9 -c {source} > {archive}", f"{CHECKSUM} {archive}"]
            if module == doomed:
                # These jobs are too quick to aim at, so one stops halfway and names its worker.
                hold = "echo $COORDINATOR_WORKER_PID > pid && mv pid victim && sleep 600"
                steps.insert(1, f"if [ $COORDINATOR_ATTEMPT = 1 ]; then {hold}; fi")
            print(" && ".join(steps), file=jobs)


def announce(*arguments: str) -> list[str]:
    print(f"\n$ coordinator {shlex.join(arguments)}", flush=True)
    return [*COORDINATOR, *arguments]


def run_batch_and_kill_a_worker(name: str, directory: Path, lease: str) -> None:
    command = announce(
        *("batch", "jobs.txt", "--name", name, "--lease", lease),
        *("--resource", "compress", "--capacity", "2", "--workers", "4"),
    )
    victim = directory / "victim"
    with (
        (directory / "checksums.txt").open("w") as checksums,
        subprocess.Popen(command, cwd=directory, stdout=checksums) as batch,
    ):
        while batch.poll() is None and not victim.exists():
            time.sleep(0.05)
        if victim.exists():
            os.kill(int(victim.read_text()), signal.SIGKILL)
    if batch.returncode != 0:
        sys.exit(f"The batch ended with status {batch.returncode}.")


def verify(modules: list[Path], directory: Path) -> None:
    expected, before, after = [], 0, 0
    for module in modules:
        original = (STDLIB / module).read_bytes()
        packed = (directory / archive_name(module)).read_bytes()
        if gzip.decompress(packed) != original:
            sys.exit(f"The archive of {module} is wrong.")
        expected.append(f"{hashlib.sha256(packed).hexdigest()}  {archive_name(module)}")
        before, after = before + len(original), after + len(packed)
    if sorted((directory / "checksums.txt").read_text().splitlines()) != sorted(expected):
        sys.exit("The batch did not print each checksum exactly once.")
    print(
        f"\nAll {len(modules)} archives unpack to their modules ({before / 1e6:.1f} MB in "
        f"{after / 1e6:.1f} MB), and each checksum is right and was printed once."
    )


def show_interrupted_attempt(name: str) -> None:
    query = ["history", "--batch", name, "--state", "interrupted", "--json"]
    interrupted = json.loads(subprocess.check_output([*COORDINATOR, *query]))
    if not interrupted:
        sys.exit("The history has no interrupted attempt.")
    print("The job whose worker was killed:")
    subprocess.run(announce("history", str(interrupted[0]["id"])), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--modules", type=int, metavar="N", help="stop after N modules")
    parser.add_argument("--lease", default="5s", help="how soon a killed worker's job is retried")
    arguments = parser.parse_args()

    modules = standard_modules()[: arguments.modules]
    name = f"stdlib-{secrets.token_hex(3)}"
    print(f"Compressing {len(modules)} modules of {STDLIB}. One worker will be killed on the way.")
    with tempfile.TemporaryDirectory() as directory:
        write_jobs(modules, Path(directory))
        run_batch_and_kill_a_worker(name, Path(directory), arguments.lease)
        verify(modules, Path(directory))
    show_interrupted_attempt(name)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
