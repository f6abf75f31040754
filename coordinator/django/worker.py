"""A worker of the project, which in a TestCase works inside the test's transaction."""

import copy
import os
from typing import Any, Unpack

from coordinator.django.conf import APP, config, task_queues
from coordinator.django.isolation import databases, detection
from coordinator.django.isolation.sharing import sharing
from coordinator.worker.app import App
from coordinator.worker.loop.worker import DEFAULT_CONCURRENCY, Worker, WorkOptions
from coordinator.worker.tasks.task import Task


class ProjectWorker(Worker):
    def __init__(
        self, app: App, concurrency: int = DEFAULT_CONCURRENCY, **options: Unpack[WorkOptions]
    ) -> None:
        if options.get("resources") is None:
            # A job may be sent to any of them: by `options(resource=)`, or by `using(queue_name=)`.
            chosen = options.get("tasks")
            own = (
                each.resource for name, each in app.tasks.items() if not chosen or name in chosen
            )
            options["resources"] = sorted({"default", *own, *config().resources, *task_queues()})
        if os.environ.get("DJANGO_SETTINGS_MODULE"):
            # All that a handler's process needs is `django.setup()`, which must come first.
            for task in app.tasks.values():
                task._setup.module = APP
        super().__init__(app, concurrency, **options)

    async def arun(self) -> None:
        if detection.testing():
            databases.publish_names()
        with sharing.for_worker():
            await super().arun()

    def _tasks(self) -> list[Task[..., Any]]:
        tasks = super()._tasks()
        if detection.test_transactions():  # which no other process could see
            tasks = [copy.copy(task) for task in tasks]
            for task in tasks:
                task._process = False
        return tasks
