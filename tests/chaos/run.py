"""One run: load and faults, then load alone, then nothing new until all has ended."""

import contextlib
import math
import random
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg

from tests.chaos import calls, faults, journal, limits, mutations, scenes
from tests.chaos.check_sleepers import SLEEP_LIMIT
from tests.chaos.record import Origin, gather
from tests.chaos.watcher import Watcher
from tests.support.replication import ask
from tests.support.waiting import wait_until

RESTART_GRACE = 5.0  # in which the kernel recovers nothing
STALL = 5 * limits.LEASE_TTL  # so long without an ending, and what remains is stuck
TRIES_ALONE = 5
BETWEEN_LULLS = 3.0
_ENDED = "select (completed + failed + cancelled + interrupted)::bigint from coordinator.totals"
_REMAINING = """select floor("limit" - used)::bigint from coordinator.budgets where budget = %s"""
_LOCAL_MODELS = "select count(*) from coordinator.models where kind <> 'remote'"
_OPEN = "select (busy + queued + delayed)::bigint from coordinator.totals"
# One more than a tenant may run at once, so the last sleeps, and only an ending can wake it.
_OVER_A_LIMIT = f"""
    select coordinator.enqueue('work', jsonb_build_object('key', %s::text || n, 'seconds', 0.1),
        resource => 'render', tenant => 'quiet')
    from generate_series(0, {limits.RESOURCES["render"]["tenant_limit"]}) n"""
# A sender that is killed leaves its job waiting. One that has a signal is left alone: if it still
# waits, its wake-up was lost.
_DISMISS = f"""
    select count(coordinator.signal(id, 'go', '{{"key": "{limits.FAREWELL}", "last": true}}'))
    from coordinator.signals asked
    where state = 'awaited' and deadline is null and awaited_at < now() - interval '1 second'
        and not exists (select from coordinator.signals where id = asked.id and state = 'kept')"""


class Run:
    def __init__(self, world, seed, load):
        self.world = world
        self.origin = Origin.now()
        self.ended = 0
        self._rng = random.Random(f"{seed}/operator")
        self._load = load
        self._steer_at, self._dismiss_at = 0.0, math.inf
        self._watcher = Watcher(world)

    def start(self):
        """Return once every resource has been used, and the scenes have been played."""
        for name in ("service", "agent"):
            self.world.actors[name].revive()
        wait_until(lambda: ask(self.world.dsn, _LOCAL_MODELS), 60)
        with ThreadPoolExecutor(3) as pool:
            early = (scenes.in_the_lab, scenes.guessed_cost, calls.end_badly)
            under_way = [pool.submit(scene, self.world) for scene in early]
            self._await_load()
            self._watcher.start()
            self._play([scenes.keys_and_signals, calls.lose_the_gateway])
            self._wait_for(under_way)
        self._dismiss_at = 0.0

    def _await_load(self):
        deadline = time.monotonic() + 60 / min(self._load, 1)
        idle = "select count(*) from coordinator.resources where completed = 0 and name = any(%s)"
        while ask(self.world.dsn, idle, list(limits.RESOURCES)):
            assert time.monotonic() < deadline, f"the load did not start: see {self.world.folder}"
            self.pass_time(0.3)

    def _play(self, parts):
        with ThreadPoolExecutor() as pool:
            self._wait_for([pool.submit(part, self.world) for part in parts])

    def meet_every_gate(self):
        deadline = time.monotonic() + 60 / min(self._load, 1)
        unmet = scenes.GATES
        while unmet:
            assert time.monotonic() < deadline, f"no request was seen to wait for {unmet}"
            self._play(partial(scenes.crowd, gate=gate) for gate in unmet & scenes.CROWDS.keys())
            self.pass_time(0.2)
            unmet = scenes.GATES - self._watcher.gates

    def pass_time(self, seconds, *, steering=True):
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            self.world.supervise()
            if steering and now >= self._steer_at:
                self._steer_at = now + 1 / self._load
                self._steer()
            if now >= self._dismiss_at:
                self._dismiss_at = now + 1
                with contextlib.suppress(psycopg.Error):
                    ask(self.world.dsn, _DISMISS)
            time.sleep(min(0.2, deadline - now))

    def _steer(self):
        """Be the operator, who moves limits while work runs."""
        with contextlib.suppress(psycopg.Error):
            self.world.resize(self._rng.randint(3, 6))
            # Only when they run low, so that budgets do hold requests.
            for name, low, most in [(limits.BUDGET, 5, 6), (limits.CALLS_BUDGET, 50, 150)]:
                if (left := ask(self.world.dsn, _REMAINING, name)) < low:
                    self.world.raise_budget(name, max(-left, 0) + self._rng.randint(0, most))
            self.ended = ask(self.world.dsn, _ENDED)

    def afflict(self, seed, count, attempts, interval, names):
        """Go on until that many faults have struck and that many attempts have ended."""
        rng = random.Random(f"{seed}/faults")
        with ThreadPoolExecutor(6) as pool:
            under_way, dealt = [], set()
            for fault in faults.schedule(rng, names):
                if len(faults.struck) >= count and self.ended >= attempts:
                    break
                dealt.add(fault)
                own_rng = random.Random(rng.random())
                under_way.append(pool.submit(faults.strike, fault, self.world, own_rng))
                self.pass_time(rng.uniform(0.2, 1.8) * interval)
                while len(under_way := _unfinished(under_way)) >= 6:
                    self.pass_time(0.2)
            self._wait_for(under_way)
            # A fault misses if another has the database away just then. None may go untested.
            for fault in filter(dealt.__contains__, faults.ROUND):
                self._make_sure_of(fault, pool, rng)

    def _make_sure_of(self, fault, pool, rng):
        for _ in range(TRIES_ALONE):
            if fault.__name__ in faults.struck:
                return
            self.pass_time(1)
            self._wait_for([pool.submit(faults.strike, fault, self.world, rng)])
        assert fault.__name__ in faults.struck, f"{fault.__name__} finds nothing to hit"

    def _wait_for(self, under_way):
        while under_way := _unfinished(under_way):
            self.pass_time(0.2)

    def finish(self, calm_seconds):
        world = self.world
        try:
            for name in (limits.BUDGET, limits.CALLS_BUDGET):
                world.raise_budget(name, 10**9)
            world.resize(limits.RESOURCES["cpu"]["capacity"])
        except psycopg.Error:  # a finding: the record is still to be checked
            journal.note("surprise", error=traceback.format_exc())
        calm_from = time.monotonic() + RESTART_GRACE + limits.LEASE_TTL
        if calm_seconds:
            self.pass_time(calm_from - time.monotonic(), steering=False)
            self._watcher.is_calm = True
            self._work_with_lulls(calm_from + calm_seconds)
        (world.folder / "stop").touch()
        self._drain()
        self._watcher.stop()
        world.kill_all()
        return gather(world.folder, world.dsn, self.origin, (calm_from, time.monotonic()))

    def _work_with_lulls(self, until):
        """Under load, the next request soon makes up for a lost wake-up. In a lull none comes."""
        lull = self.world.folder / "lull"
        while time.monotonic() < until:
            self.pass_time(BETWEEN_LULLS, steering=False)
            lull.touch()
            self._let_work_end()
            ask(self.world.dsn, _OVER_A_LIMIT, f"harness-{self._rng.random()}")
            self._let_work_end()
            lull.unlink()

    def _let_work_end(self):
        deadline = time.monotonic() + 2 * SLEEP_LIMIT
        while time.monotonic() < deadline and ask(self.world.dsn, _OPEN):
            self.pass_time(0.2, steering=False)

    def _drain(self):
        """Wait until nothing has been open or ended for a while, or until nothing moves."""
        quiet_for = 1 + 0.3 / self._load
        ended, moved_at = None, time.monotonic()
        while time.monotonic() < moved_at + STALL:
            if ended != (ended := ask(self.world.dsn, _ENDED)):
                moved_at = time.monotonic()
            elif time.monotonic() > moved_at + quiet_for and not ask(self.world.dsn, _OPEN):
                return
            self.pass_time(0.3, steering=False)


def _unfinished(futures):
    """Raises what a fault raised: then the harness is broken, and the run proves nothing."""
    return [future for future in futures if not future.done() or future.result()]


def chaos(world, options):
    run = Run(world, options.seed, options.load)
    mutations.take_out(options.without & mutations.EARLY.keys(), world.dsn)
    run.start()
    if not options.only:
        run.meet_every_gate()
    mutations.take_out(options.without - mutations.EARLY.keys(), world.dsn)
    run.afflict(options.seed, options.faults, options.attempts, options.interval, options.only)
    return run.finish(options.calm)
