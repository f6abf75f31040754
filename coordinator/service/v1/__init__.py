"""The product over HTTP, for hosts that cannot reach the database.

Each route turns its request into an operation, and `access.perform` alone decides whether the
caller may have it done.
"""

from fastapi import APIRouter, Depends

from coordinator.service.bodies import MIB
from coordinator.service.v1 import (
    attempts,
    authority,
    commands,
    jobs,
    limits,
    models,
    operations,
    reports,
    signals,
    tickets,
    workspaces,
)
from coordinator.service.v1.access import translate_errors

router = APIRouter(prefix="/v1", dependencies=[Depends(translate_errors)])
for _part in (tickets, jobs, signals, reports, attempts, limits, workspaces, authority, operations):
    router.include_router(_part.router)
router.include_router(commands.router)
router.include_router(models.router)
router.include_router(tickets.locks)

# A result of 1 MiB must fit with its envelope, and the library's pages with their JSON quoted.
BODY_LIMITS = {"/v1/": 2 * MIB, "/v1/jobs/batch": 8 * MIB, "/v1/sql/functions/": 24 * MIB}
