"""Steady load without faults, to see whether anything grows that should not."""

import collections
import json
import time

import psutil
import psycopg

from tests.chaos.run import Run

_SAMPLE_EVERY = 10.0
_PARTS = 5
# The record is meant to grow, until retention prunes it. Every other table is hot.
_RECORD = ["_reservation", "_model_event", "_step", "_spawn", "_change", "_sample"]
_RECORD += ["_execution", "_event", "_token", "_attempt_token", "_output_chunk", "_hourly"]
_RECORD += ["_replay", "_signal", "_signal_wait", "_total", "_long_hold"]
_SIZES = """
    select relname, pg_total_relation_size(oid) / 1024 from pg_class
    where relnamespace = 'coordinator'::regnamespace and relkind = 'r' and not relispartition
        and relname <> all(%s)
"""
_BACKENDS = "select pid from pg_stat_activity where backend_type = 'client backend'"
# By unit: growth up to this much, or up to a tenth, is noise.
_NOISE = {"MB": 2, "connections": 4, "descriptors": 8, "threads": 8, "kB": 128}
# Call ids are kept for ten minutes, and their space is free only after the vacuum that follows.
_SETTLED_BY = {"_call": 3}


def _sample(world):
    values = {}
    for actor in world.actors.values():
        process = psutil.Process(actor.pid)
        values[actor.name, "MB"] = process.memory_info().rss / 2**20
        values[actor.name, "descriptors"] = process.num_fds()
        values[actor.name, "threads"] = process.num_threads()
    with psycopg.connect(world.dsn, autocommit=True) as conn:
        values |= {(table, "kB"): size for table, size in conn.execute(_SIZES, [_RECORD])}
        backends = [pid for (pid,) in conn.execute(_BACKENDS)]
        values["PostgreSQL", "connections"] = len(backends)
        values["PostgreSQL", "MB"] = sum(map(_private_memory, backends)) / 2**20
    return values


def _private_memory(pid):
    try:
        memory = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return memory.rss - memory.shared


def peaks(samples):
    """The highest value of each series in each fifth of the run."""
    series = collections.defaultdict(lambda: [0] * _PARTS)
    for number, sample in enumerate(samples):
        part = number * _PARTS // len(samples)
        for name, value in sample.items():
            series[name][part] = max(series[name][part], value)
    return series


def growing(series):
    """The last fifth against the middle one."""
    return [
        (name, unit)
        for (name, unit), parts in series.items()
        if parts[-1] - (settled := parts[_SETTLED_BY.get(name, 2)])
        > max(_NOISE[unit], settled / 10)
    ]


def soak(world, options):
    run = Run(world, options.seed, options.load)
    run.start()
    samples, deadline = [], time.monotonic() + 60 * options.soak
    with (world.folder / "samples.txt").open("w", buffering=1) as log:
        while time.monotonic() < deadline:
            run.pass_time(min(_SAMPLE_EVERY, 60 * options.soak / _PARTS / 2))
            samples.append(_sample(world))
            print(json.dumps({" ".join(k): v for k, v in samples[-1].items()}), file=log)
    series = peaks(samples)
    grown = growing(series)
    print("The highest value in each fifth of the run:")
    for (name, unit), parts in sorted(series.items(), key=lambda item: item[0][::-1]):
        if unit in ("MB", "connections") or max(parts) - min(parts) > _NOISE[unit] / 2:
            figures = "".join(f"{part:9,.0f}" for part in parts)
            print(f"  {name:<22}{figures} {unit}{'  GROWS' * ((name, unit) in grown)}")
    return run.finish(calm_seconds=0), grown
