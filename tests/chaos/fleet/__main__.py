"""`make chaos-fleet`. Exits with 1 if the fleet lost work, passed a limit or left a machine."""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos import journal
from tests.chaos.fleet import checker, faults
from tests.chaos.fleet.run import run


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.fleet", description=__doc__)
    add, kinds = parser.add_argument, [fault.__name__ for fault in faults.ROUND]
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--jobs", type=int, default=30, help="besides those that the faults need")
    add("--faults", type=int, default=len(kinds), help="default: one of each kind")
    add("--interval", type=float, default=0.5, help="mean seconds between faults")
    add("--only", nargs="+", choices=kinds, metavar="FAULT", help=f"of: {', '.join(kinds)}")
    add("--keep", action="store_true", help="keep the journals and logs of a run that passes")
    options = parser.parse_args()
    if options.faults < 1:
        parser.error("--faults must be at least 1")
    return options


def main():
    options, started = parse(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="coordinator-journals-"))
    print(f"seed {options.seed}; journals and logs in {folder}", flush=True)
    asyncio.run(run(folder, options))
    record = checker.Record(journal.read(folder))
    print(checker.summary(record))
    if violations := checker.violations(record):
        print(*(f"VIOLATION of {check}: {text}" for check, text in violations), sep="\n")
        sys.exit(f"FAILED with seed {options.seed}")
    print(f"no violation, in {time.monotonic() - started:.0f} s")
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
