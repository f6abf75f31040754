"""Run workloads against coordinator and its peers, interleaved, and judge each target."""

import argparse
import json
import os
import signal
import sys
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import psycopg

from benchmarks import chart, earlier, report, server
from benchmarks.harness import BenchmarkError, Case, measure
from benchmarks.workloads import discover
from coordinator.errors import CoordinatorError

WORKLOADS = discover()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="workloads:\n"
        + "\n".join(f"  {name:12}{each.description}" for name, each in WORKLOADS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--dsn", help="URL of a role that may create databases (default: a temporary server)")
    add(
        "--case",
        action="append",
        metavar="PEER[:KEY=N,...]",
        help="instead of the workload's own; keys are jobs and those of the peer's TUNING",
    )
    add("--against", metavar="COMMIT", help="add that commit of coordinator as the peer `earlier`")
    add("--rounds", type=int, default=3, help="figures are medians over these (default: 3)")
    add("--scale", type=float, default=1, help="multiplies the jobs and lanes, for a trial")
    add("--json", type=Path, metavar="FILE", help="also save every round's figures")
    add("--chart", type=Path, metavar="FILE", help="draw the headline workloads, if they ran")
    add("--check", action="store_true", help="exit with status 1 if a target is missed")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {min(unknown)!r}; known: {', '.join(WORKLOADS)}")
    compared = [name for name, each in WORKLOADS.items() if earlier.is_rival_in(each)]
    if arguments.against and set(compared).isdisjoint(arguments.workloads or WORKLOADS):
        parser.error(f"--against needs one of these workloads: {', '.join(compared)}")
    if arguments.rounds < 1 or not arguments.scale > 0:
        parser.error("--rounds and --scale must be above 0")
    if arguments.dsn and not arguments.dsn.startswith(("postgresql://", "postgres://")):
        parser.error("--dsn must be a postgresql:// URL, which every peer can read")
    return arguments


def run(arguments: argparse.Namespace) -> bool:
    """Returns whether every target that could be judged was met."""
    chosen_cases = [Case.parse(text) for text in arguments.case or ()]
    verdicts, saved, runs = [], {}, {}
    with ExitStack() as stack:
        rival = arguments.against and stack.enter_context(earlier.extracted(arguments.against))
        dsn = arguments.dsn or stack.enter_context(server.temporary_server())
        print(f"{server.describe(dsn)}; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
        print(f"Medians [and ranges] of {arguments.rounds}, at {arguments.scale:g}x the sizes")
        if rival:
            print(f"The peer `{rival.label}` is coordinator at {arguments.against}")
        for name in arguments.workloads or WORKLOADS:
            workload = WORKLOADS[name]
            cases = chosen_cases or [Case.parse(text) for text in workload.cases]
            if rival and earlier.is_rival_in(workload):
                cases = [rival, *cases]  # next in time to today's, which comes first
            results = measure(dsn, workload, cases, arguments.rounds, arguments.scale)
            print(*report.figures(workload, results), sep="\n")
            medians = runs[name] = {label: result.medians() for label, result in results.items()}
            for target in workload.targets:
                if (value := target.value(medians)) is not None:
                    print(report.verdict(target, value, target.rival(medians)))
                    verdicts.append(target.met(value))
            sys.stdout.flush()
            saved[name] = {label: asdict(result) for label, result in results.items()}
            if arguments.json:
                arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    if arguments.chart and chart.can_draw(runs):
        arguments.chart.write_text(chart.draw(runs))
    print(f"\n{sum(verdicts)} of {len(verdicts)} targets met")
    return all(verdicts)


def main() -> None:
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    try:
        met = run(arguments)
    except (BenchmarkError, CoordinatorError, psycopg.OperationalError, OSError) as error:
        sys.exit(f"benchmarks: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    sys.exit(1 if arguments.check and not met else 0)


if __name__ == "__main__":
    main()
