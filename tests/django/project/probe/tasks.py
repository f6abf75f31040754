import asyncio
import os

from django.db import connection, transaction

from coordinator import current_job
from coordinator.django import co
from probe.models import Note


def texts():
    return sorted(Note.objects.values_list("text", flat=True))


@co.task
def write(text: str) -> list[str]:
    Note.objects.create(text=text)
    return texts()


@co.task
async def awrite(text: str) -> list[str]:
    await Note.objects.acreate(text=text)
    return await asyncio.to_thread(texts)


@co.task(process=True)
def write_apart(text: str) -> dict:
    Note.objects.create(text=text)
    follower = write.enqueue(f"after {text}")
    return {"pid": os.getpid(), "texts": texts(), "follower": follower.id}


@co.task(backoff=3600)
def stumble() -> None:
    """Fails outside a transaction, then inside one, and then completes in one."""
    job = current_job()
    job.step("once", lambda: Note.objects.create(text="step").id)
    if job.attempt == 1:
        Note.objects.create(text="step")
    with transaction.atomic():
        Note.objects.create(text=f"attempt {job.attempt}")
        write.enqueue(f"enqueued by {job.attempt}")
        transaction.on_commit(lambda: Note.objects.create(text=f"committed {job.attempt}"))
        if job.attempt == 2:
            Note.objects.create(text="step")
        job.complete(connection)


@co.task(max_attempts=1)
def slow_transaction(text: str, fail: bool) -> None:
    with transaction.atomic():
        Note.objects.create(text=text)
        current_job().sleep(0.05)
        if fail:
            raise ValueError(text)


@co.task(timeout=0.1, stop_grace=0.1, max_attempts=2)
def query_for_ever() -> None:
    while True:
        texts()


@co.task
def leave_open() -> None:
    transaction.atomic().__enter__()
    Note.objects.create(text="never committed")
