"""The faults. Each makes what it needs, such as a busy machine, and returns once it has struck."""

import asyncio
import contextlib
import signal
from datetime import timedelta

from tests.chaos.fleet.cloud import Mishap
from tests.chaos.fleet.settings import MAXIMUM, RESERVATION_TTL
from tests.chaos.fleet.world import until

TEMPLATES = list(MAXIMUM)
BUSY_SILENCE = 10  # after which the service doubts a busy runner


@contextlib.asynccontextmanager
async def _going_wrong(world, calls, mishap, at_least=1):
    async with world.locks[calls]:
        world.cloud.mishaps[calls] = mishap
        yield
        await until(f"{mishap} has met {calls}", lambda: mishap.calls >= at_least)
        del world.cloud.mishaps[calls]


async def _bad_start(world, rng, **how):
    """The next waits until a job has run, or the template would rest for ever longer."""
    template, mishap = rng.choice(TEMPLATES), Mishap(left=1, **how)
    async with _going_wrong(world, template, mishap):
        jobs = []
        while not mishap.calls:  # a job may find an idle machine
            jobs.append(await world.hold(template))
            await jobs[-1].machine()
        await asyncio.sleep(rng.uniform(0, 4) if mishap.answer == "hang" else 0)
        for held in jobs:
            held.release()


async def start_fails(world, rng):
    await _bad_start(world, rng, answer="fail", acts=False)


async def start_fails_late(world, rng):
    await _bad_start(world, rng, answer="fail", boot=rng.choice([0, 1]))


async def start_hangs(world, rng):
    await _bad_start(world, rng, answer="hang", acts=False)


async def start_hangs_late(world, rng):
    await _bad_start(world, rng, answer="hang", boot=rng.choice([0, rng.uniform(2, 4)]))


async def slow_boot(world, rng):
    await _bad_start(world, rng, boot=RESERVATION_TTL + rng.uniform(1, 4))


async def endless_boot(world, rng):
    await _bad_start(world, rng, boot=10**6)


async def _harm_busy(world, rng, harm, template=None, **options):
    held = await world.hold(template or rng.choice(TEMPLATES), **options)
    await held.machine()
    await asyncio.sleep(rng.uniform(0, 2))
    harm(await held.machine())
    held.release()


async def reclaim_busy(world, rng):
    await _harm_busy(world, rng, world.cloud.reclaim)


async def power_off_busy(world, rng):
    await _harm_busy(world, rng, world.cloud.power_off)


async def kill_busy_runner(world, rng):
    """Its machine is still listed, so only the lease's end brings the job back."""
    await _harm_busy(world, rng, world.cloud.kill_runner, "vm", lease_ttl=8)


async def kill_idle_runner(world, rng):
    world.cloud.kill_runner(await world.freeze_idle_machine("vm"))


async def power_off_idle(world, rng):
    world.cloud.power_off(await world.freeze_idle_machine(rng.choice(TEMPLATES)))


async def reclaim_any(world, rng):
    """Up to three, whether they boot, enrol, claim, work or report."""
    machines = list((await until("a machine exists", lambda: world.cloud.machines)).values())
    for machine in rng.sample(machines, min(rng.randint(1, 3), len(machines))):
        world.cloud.reclaim(machine)


async def _bad_calls(world, calls, count, **how):
    async with _going_wrong(world, calls, Mishap(left=count, **how), count):
        if calls == "stop":
            await world.enqueue("vm", "staged", {})


async def empty_listings(world, rng):
    await _bad_calls(world, "list", rng.randint(2, 8), distort=lambda names: set())


async def partial_listings(world, rng):
    shown = rng.sample("0123456789abcdef", 8)
    await _bad_calls(
        world, "list", rng.randint(2, 8), distort=lambda names: {n for n in names if n[-1] in shown}
    )


async def stale_listings(world, rng):
    old = set(world.cloud.machines)
    await asyncio.sleep(rng.uniform(0, 3))
    await _bad_calls(world, "list", rng.randint(2, 8), distort=lambda names: old)


async def list_fails(world, rng):
    await _bad_calls(world, "list", rng.randint(1, 3), answer="fail", acts=False)


async def list_hangs(world, rng):
    await _bad_calls(world, "list", 1, answer="hang", acts=False)


async def stop_fails(world, rng):
    await _bad_calls(world, "stop", rng.randint(1, 2), answer="fail", acts=False)


async def stop_hangs(world, rng):
    await _bad_calls(world, "stop", 1, answer="hang", acts=rng.random() < 0.5)


async def _rotate(world, overlap, delay):
    async with world.locks["provisioner"]:
        [new] = await world.ask(
            "select secret from coordinator.rotate_token(%s, %s)",
            world.token["id"],
            timedelta(seconds=overlap),
        )
        await asyncio.sleep(delay)
        world.write_secret(new["secret"])


async def rotate(world, rng):
    await _rotate(world, overlap=1, delay=0)


async def rotate_late(world, rng):
    """The file gets the new secret only after the old one has expired."""
    await _rotate(world, overlap=0.5, delay=rng.uniform(2, 3))


async def _restart_provisioner(world, rng, number, drains):
    async with world.locks["provisioner"]:
        if number == signal.SIGTERM and world.drains != drains:
            await world.end("provisioner", signal.SIGKILL)
            world.start_provisioner(drains=drains)
            await asyncio.sleep(2)
        await world.end("provisioner", number)
        await asyncio.sleep(rng.uniform(0, 1.5))
        world.start_provisioner(drains=rng.random() < 0.5)
        await asyncio.sleep(1)


async def kill_provisioner(world, rng):
    await _restart_provisioner(world, rng, signal.SIGKILL, None)


async def stop_provisioner(world, rng):
    await _restart_provisioner(world, rng, signal.SIGTERM, False)


async def drain_provisioner(world, rng):
    await _restart_provisioner(world, rng, signal.SIGTERM, True)


async def _restart_service(world, rng, number):
    async with world.locks["service"]:
        await world.end("service", number)
        await asyncio.sleep(rng.uniform(0, 2))
        await world.start_service()
        await asyncio.sleep(1)  # or several restarts would be one long outage


async def kill_service(world, rng):
    await _restart_service(world, rng, signal.SIGKILL)


async def stop_service(world, rng):
    await _restart_service(world, rng, signal.SIGTERM)


async def blind_outage(world, rng):
    """All runners seem dead after it, the listings agree, and some are slow to call again."""
    mishap = Mishap(distort=lambda names: set())
    async with world.locks["service"], _going_wrong(world, "list", mishap):
        await world.end("service", rng.choice([signal.SIGKILL, signal.SIGTERM]))
        slow = [machine for held in world.bystanders if (machine := held.running_on())]
        for machine in slow:
            machine.runner.signal(signal.SIGSTOP)
        await asyncio.sleep(BUSY_SILENCE)
        await world.start_service()
        await asyncio.sleep(3)
        for machine in slow:
            world.cloud.thaw(machine)
        enough = mishap.calls + 2
        await until("the provisioner lists again", lambda: mishap.calls >= enough)


async def cancel_waiting(world, rng):
    held = await world.hold(rng.choice(TEMPLATES))
    await asyncio.sleep(rng.uniform(0, 0.3))
    await world.cancel(held)


async def cancel_running(world, rng):
    held = await world.hold(rng.choice(TEMPLATES))
    await held.machine()
    await world.cancel(held)


async def cancel_reclaimed(world, rng):
    held = await world.hold(rng.choice(TEMPLATES))
    rng.choice([world.cloud.reclaim, world.cloud.power_off])(await held.machine())
    await world.cancel(held)


# The first round is in this order: a wrong listing before any restart excuses it, and then those
# that take longest to heal.
ROUND = [
    empty_listings,
    power_off_idle,
    kill_idle_runner,
    power_off_busy,
    endless_boot,
    kill_busy_runner,
    blind_outage,
    cancel_reclaimed,
    stop_provisioner,
    slow_boot,
    start_hangs_late,
    reclaim_busy,
    kill_service,
    stale_listings,
    start_fails_late,
    drain_provisioner,
    stop_hangs,
    start_hangs,
    reclaim_any,
    stop_service,
    rotate_late,
    partial_listings,
    start_fails,
    list_hangs,
    stop_fails,
    kill_provisioner,
    cancel_running,
    rotate,
    list_fails,
    cancel_waiting,
]
RESTARTS = {
    *(kill_provisioner, stop_provisioner, drain_provisioner),
    *(kill_service, stop_service, blind_outage),
}


def schedule(rng, count, kinds):
    """For a while after a restart no machine is judged gone, so every other round has none."""
    faults, others = list(kinds), [kind for kind in kinds if kind not in RESTARTS]
    while len(faults) < count:
        faults += rng.sample(others, len(others)) + rng.sample(kinds, len(kinds))
    return faults[:count]
