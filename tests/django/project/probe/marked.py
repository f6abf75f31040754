"""Run by pytest-django alone."""

import pytest

from coordinator.django import co
from coordinator.django.testing import arun_until_empty, run_until_empty
from probe import tasks
from probe.models import Note


@pytest.mark.parametrize("fixture", ["db", "db", "transactional_db", "transactional_db"])
def test_jobs_run_and_do_not_stay(request, fixture):
    request.getfixturevalue(fixture)
    assert co.queue() == []
    job = tasks.awrite.enqueue("b")
    Note.objects.create(text="a")
    run_until_empty()
    assert job.result() == ["a", "b"]
    tasks.write.enqueue("left behind")


@pytest.mark.asyncio
@pytest.mark.django_db
@pytest.mark.parametrize("n", [1, 2])
async def test_an_async_test_leaves_nothing_either(n):
    job = await tasks.awrite.aenqueue("a")
    await arun_until_empty()
    assert await job.result() == ["a"]
    await tasks.write.aenqueue("left behind")


def test_without_the_mark_an_enqueue_is_refused():
    with pytest.raises(RuntimeError, match="django_db"):
        tasks.write.enqueue("a")
