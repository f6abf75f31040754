"""`make chaos`. Exits with 1 if a guarantee was broken.

The seed fixes the order of faults and each client's choices, but not the timing, so a rare failure
may take several runs to return. A run that fails keeps its notes and logs.
"""

import argparse
import gc
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos import checker, faults
from tests.chaos.mutations import MUTATIONS
from tests.chaos.run import chaos
from tests.chaos.soak import soak
from tests.chaos.world import World


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add, kinds = parser.add_argument, [fault.__name__ for fault in faults.ROUND]
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--faults", type=int, default=30, help="go on until this many have struck")
    add("--attempts", type=int, default=0, help="and until this many attempts have ended")
    add("--interval", type=float, default=1.0, help="mean seconds between faults")
    add("--only", nargs="+", choices=kinds, metavar="FAULT", help=f"of: {', '.join(kinds)}")
    add("--load", type=float, default=1.0, help="how fast clients ask, as a multiple")
    add("--calm", type=float, default=6.0, help="seconds of load after the faults have worn off")
    add(
        "--without",
        nargs="+",
        default=[],
        choices=MUTATIONS,
        help="take these out of the kernel first",
    )
    add("--soak", type=float, metavar="MINUTES", help="no faults: watch for growth instead")
    add("--keep", action="store_true", help="keep the journals and logs of a run that passes")
    return parser.parse_args()


def main():
    options, started = parse(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="coordinator-journals-"))
    print(f"seed {options.seed}; journals and logs in {folder}", flush=True)
    gc.set_threshold(100_000)  # the record is millions of objects, none of them garbage
    with World(folder, options.seed, options.load) as world:
        record, grown = soak(world, options) if options.soak else (chaos(world, options), [])
    print(checker.summary(record))
    violations = checker.violations(record)
    for violation in violations:
        print(checker.explain(violation, record))
    if violations or grown:
        again = " ".join(
            [*sys.argv[1:], *["--seed", str(options.seed)] * ("--seed" not in sys.argv)]
        )
        sys.exit(f"FAILED with seed {options.seed}. Again: make chaos ARGS='{again}'")
    print(f"no violation, in {time.monotonic() - started:.0f} s")
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
