"""One run: a rush, then jobs and faults, then nothing new until the fleet has wound down."""

import asyncio
import random
import signal
from collections import Counter

from tests.chaos import journal
from tests.chaos.fleet import faults
from tests.chaos.fleet.settings import CAP, MAXIMUM, WARM, WORKSPACES
from tests.chaos.fleet.world import Stuck, World, until

FAULTS_AT_ONCE = 12
MOST_OPEN_JOBS = 40


async def _rush(world):
    """Ask for more than the cap and each maximum allow."""
    capped = [await world.hold("linux", "capped") for _ in range(CAP + 1)]
    await until("the cap is reached", lambda: sum(bool(h.running_on()) for h in capped) >= CAP)
    others = [await world.hold(name) for name, most in MAXIMUM.items() for _ in range(most + 1)]
    await until("the fleet is full", lambda: len(world.cloud.machines) >= sum(MAXIMUM.values()))
    await asyncio.sleep(1)
    for held in capped + others:
        held.release()


async def _strike(world, fault, rng, room):
    journal.note("fault", name=fault.__name__)
    await fault(world, rng)
    journal.note("struck", name=fault.__name__)
    room.release()


async def _afflict(world, options):
    rng, room = random.Random(options.seed), asyncio.Semaphore(FAULTS_AT_ONCE)
    kinds = [fault for fault in faults.ROUND if not options.only or fault.__name__ in options.only]
    # Uneven waves of jobs, one after each fault, so that the fleet is now full and now idle.
    weights = [rng.expovariate(1) for _ in range(options.faults)]
    waves = Counter(rng.choices(range(options.faults), weights, k=options.jobs))

    async def queue_is_short():
        return await world.open_jobs() < MOST_OPEN_JOBS

    async with asyncio.TaskGroup() as group:
        for number, fault in enumerate(faults.schedule(rng, options.faults, kinds)):
            await room.acquire()
            group.create_task(_strike(world, fault, random.Random(rng.random()), room))
            await asyncio.sleep(rng.uniform(0, 2 * options.interval))
            await until("the queue is short", queue_is_short)
            async with world.locks["new jobs"]:
                for _ in range(waves[number]):
                    label, seconds = rng.choice(["linux", *MAXIMUM]), rng.choice([0, 0, 0.2, 1, 3])
                    [workspace] = rng.choices(WORKSPACES, [5, 3, 1])
                    await world.enqueue(label, workspace, {"seconds": seconds})


async def _wind_down(world):
    async def no_job_is_open():
        return not await world.open_jobs()

    async def only_the_pool_is_left():
        known, machines = await world.open_runners(), world.cloud.machines
        alive = Counter(each.template for each in machines.values() if each.runner.alive)
        pool = dict.fromkeys(MAXIMUM, WARM)
        return alive == pool and alive.total() == len(machines) and set(known) == set(machines)

    await until("every job has ended", no_job_is_open)
    await until("only the warm pool is left", only_the_pool_is_left)
    await world.end("provisioner", signal.SIGTERM)


async def run(folder, options):
    """Leaves all that the checker needs in the folder's journals."""
    world = World(folder)
    async with world.running():
        try:
            # Whatever a fault does, it does beside a healthy busy machine of each kind.
            world.bystanders = [await world.hold(template) for template in MAXIMUM]
            for held in world.bystanders:
                await held.machine()
            await _rush(world)
            await _afflict(world, options)
            for held in world.bystanders:
                held.release()
            await _wind_down(world)
        except* Stuck as stuck:
            for error in stuck.exceptions:
                journal.note("surprise", error=str(error))
        history = "select id as job, state, cause, final, host, result from coordinator.history"
        for row in await world.ask(history):
            journal.note("recorded", **row)
        journal.note("end", cloud=list(world.cloud.machines), open=await world.open_runners())
    for log in folder.glob("*.log"):
        if "Traceback" in log.read_text():
            journal.note("surprise", error=f"{log.name} has a traceback")
