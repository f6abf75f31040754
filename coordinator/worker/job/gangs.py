"""Where the members of a gang meet, and what their commands are told.

A host's name need not resolve, so rank 0 tells the others its address. That is the one from which
it reaches the database, since they all reach that too.
"""

import asyncio
import contextlib
import functools
import ipaddress
import math
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from psycopg.conninfo import conninfo_to_dict

from coordinator.db.operations import Call
from coordinator.db.target import service_url
from coordinator.db.waiting import Flag
from coordinator.errors import DatabaseUnavailable, ResourceLocked
from coordinator.worker.job.attempt import Attempt
from coordinator.worker.job.running import RunningJob

_FIRST_PAUSE_SECONDS = 0.005
_LONGEST_PAUSE_SECONDS = 0.25
_LOOPBACK = "127.0.0.1"


async def meet(attempt: Attempt, address: str | None) -> None:
    """Put the meeting place into the grant, unless the attempt is told to stop first."""
    server, own = await asyncio.to_thread(_route_to, attempt.core.transport.dsn)
    offered = _offer(address or own) if attempt.options["gang"]["rank"] == 0 else None
    pause = _FIRST_PAUSE_SECONDS
    attempt.waits.add(stopped := Flag())
    try:
        while not attempt.stopped:
            with contextlib.suppress(DatabaseUnavailable, ResourceLocked):
                call = Call("meet", attempt.lease_args | {"place": offered}, retry_for=0)
                [row] = await attempt.core.arun(call)
                if place := row["meet"]:
                    attempt.grant["meeting_place"] = _address_in(place, server), place["port"]
                    return
            await stopped.await_set(pause)
            pause = min(pause * 1.5, _LONGEST_PAUSE_SECONDS)
    finally:
        attempt.waits.remove(stopped)


def gang_environment(job: RunningJob) -> dict[str, str]:
    """What `torchrun` reads, what is commonly passed to it, and what it would tell one process."""
    if job.meeting_place is None:
        return {}
    address, port = job.meeting_place
    launch = {
        "NNODES": len(job.peers),
        "NODE_RANK": job.rank,
        "NPROC_PER_NODE": len(job.devices) or 1,
        "MASTER_ADDR": address,
        "MASTER_PORT": port,
    }
    variables = {
        **launch,
        **{f"PET_{name}": value for name, value in launch.items()},
        # Or torchrun would kill its workers 30 s into a longer grace.
        "PET_SHUTDOWN_TIMEOUT": max(math.ceil(job._attempt.stop_grace), 30),
        "RANK": job.rank,
        "WORLD_SIZE": len(job.peers),
        "LOCAL_RANK": 0,
        "COORDINATOR_RANK": job.rank,
        "COORDINATOR_PEERS": ",".join(job.peers),
    }
    return {name: str(value) for name, value in variables.items()}


def _offer(address: str | None) -> dict[str, Any]:
    import psutil  # which a client need not pay for

    with socket.create_server(("", 0)) as probe:
        port = probe.getsockname()[1]
    if address:
        return {"address": address, "port": port}
    addresses = [each.address for listed in psutil.net_if_addrs().values() for each in listed]
    return {"machine": socket.gethostname(), "addresses": addresses[:256], "port": port}


def _address_in(place: dict[str, Any], server: str | None) -> str:
    """Without an `address`, rank 0 has the database, or a proxy for it, on its own machine."""
    if address := place.get("address"):
        return str(address)
    if server and server in place["addresses"]:
        return server
    return _LOOPBACK if place["machine"] == socket.gethostname() else str(place["machine"])


@functools.cache
def _route_to(dsn: str) -> tuple[str | None, str | None]:
    """The address of the database or the service, and ours on the way there. None if local."""
    if service_url(dsn):
        hosts = urlsplit(dsn).hostname or ""
    else:
        settings = conninfo_to_dict(dsn)
        hosts = str(settings.get("hostaddr") or settings.get("host") or os.getenv("PGHOST", ""))
    for host in hosts.split(","):
        if not host or host.startswith(("/", "@")):
            continue
        with contextlib.suppress(OSError):
            found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
            family, kind, _, _, server = min(found, key=lambda each: each[0] != socket.AF_INET)
            with socket.socket(family, kind) as probe:
                probe.connect(server)  # which only picks the route, and sends nothing
                if not ipaddress.ip_address(own := probe.getsockname()[0]).is_loopback:
                    return str(server[0]), own
    return None, None
