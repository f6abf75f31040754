"""`django.tasks`, from Django 6 on."""

from datetime import datetime, timedelta
from unittest import mock, skipUnless

import django
from django.db import transaction
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone

from coordinator import JobCancelled
from coordinator.django import co
from coordinator.django.testing import arun_until_empty, clock, run_for, run_until_empty
from probe import tasks

if HAS_TASKS := django.VERSION >= (6,):
    from django.tasks import default_task_backend, signals, task_backends
    from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch

    from probe import chores


@skipUnless(HAS_TASKS, "needs Django 6")
class Backend(TestCase):
    def heard(self):
        heard = []

        def hear(signal, sender, task_result, **_):
            assert sender is type(task_backends["default"])
            heard.append((task_result.status, task_result.attempts, len(tasks.texts())))

        for signal in (signals.task_enqueued, signals.task_started, signals.task_finished):
            signal.connect(hear, weak=False)
            self.addCleanup(signal.disconnect, hear)
        return heard

    def test_a_result_from_start_to_end(self):
        heard, result = self.heard(), chores.echo.using(priority=-7).enqueue((1, 2), task=b"x")
        assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
        assert (result.args, result.kwargs) == ([[1, 2]], {"task": "x"})
        assert chores.echo.get_result(result.id) == result
        run_until_empty()
        result.refresh()
        assert result.return_value == [[[1, 2]], {"task": "x"}]
        assert (result.errors, result.worker_ids) == ([], [co.inspect(int(result.id)).owner])
        assert result.enqueued_at < result.started_at == result.last_attempted_at
        assert result.started_at < result.finished_at
        assert default_task_backend.get_result(result.id) == result
        assert heard == [("READY", 0, 0), ("RUNNING", 1, 0), ("SUCCESSFUL", 1, 0)]

    async def test_async(self):
        heard, result = self.heard(), await chores.note.aenqueue("a")
        assert co.queue()[0].resource == "mail"
        await arun_until_empty()
        await result.arefresh()
        assert result.return_value == (await chores.note.aget_result(result.id)).return_value == 1
        assert heard[-1] == ("SUCCESSFUL", 1, 1)

    def test_an_exception_is_final(self):
        heard, result, nan = self.heard(), chores.fail.enqueue(), chores.unstorable.enqueue()
        with self.assertLogs("django.tasks", "ERROR") as logged:
            run_until_empty()
        result.refresh()
        [error] = result.errors
        assert (result.status, result.attempts) == ("FAILED", 1)
        assert error.exception_class is logged.records[0].exc_info[0] is chores.OutOfInk
        assert "in fail\n" in error.traceback
        assert heard.count(("FAILED", 1, 0)) == 2
        nan.refresh()
        assert "cannot be stored" in nan.errors[0].traceback

    def test_an_error_has_the_class_that_was_raised_last(self):
        results = [chores.wrap.enqueue("group"), chores.wrap.enqueue("plain")]
        run_until_empty()
        errors = [chores.wrap.get_result(each.id).errors[0] for each in results]
        assert [each.exception_class for each in errors] == [ExceptionGroup, ValueError]

    def test_a_task_that_is_new_waits_for_a_worker_that_has_it(self):
        result = chores.echo.enqueue()
        with mock.patch.dict(vars(chores)):
            del chores.echo
            run_for(30)
        run_until_empty()
        result.refresh()
        assert (result.status, result.attempts, result.errors) == ("SUCCESSFUL", 1, [])

    def test_retries_and_context(self):
        heard = self.heard()
        result = chores.third_time_lucky.using(queue_name="any").enqueue("a")
        run_for(0)
        result.refresh()
        assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)
        run_until_empty()
        result.refresh()
        assert result.return_value == [result.id, "RUNNING", ["a"], 2]
        assert [each.exception_class for each in result.errors] == [chores.OutOfInk] * 2
        assert result.last_attempted_at - result.started_at > timedelta(minutes=1)
        assert [status for status, *_ in heard] == ["READY", *["RUNNING"] * 3, "SUCCESSFUL"]
        assert result.task.get_result(result.id).task.queue_name == "any"

    def test_priority_beats_a_long_wait_and_run_after_defers(self):
        later = chores.echo.using(priority=100, run_after=timezone.now() + timedelta(days=1))
        results = [later.enqueue(), chores.echo.using(priority=-1).enqueue(), chores.echo.enqueue()]
        clock.advance(timedelta(minutes=30))
        results.append(chores.echo.using(priority=1).enqueue())
        run_until_empty()
        assert [str(each.id) for each in co.history()] == [each.id for each in reversed(results)]
        results[0].refresh()
        assert results[0].started_at >= later.run_after

    @override_settings(USE_TZ=False)
    def test_times_without_zones(self):
        soon = datetime.now() + timedelta(hours=1)  # noqa: DTZ005
        result = chores.echo.using(run_after=soon).enqueue()
        run_until_empty()
        result.refresh()
        assert timedelta(0) <= result.started_at - soon < timedelta(minutes=1)

    def test_a_cancelled_task_has_failed(self):
        result = chores.echo.enqueue()
        co.cancel(int(result.id))
        result.refresh()
        assert (result.status, result.attempts) == ("FAILED", 0)
        assert result.errors[0].exception_class is JobCancelled

    def test_bad_input(self):
        for id in ("", "abc", "0", "-1", "9" * 18, "9" * 30, str(tasks.write.enqueue("a").id)):
            with self.assertRaises(TaskResultDoesNotExist):
                default_task_backend.get_result(id)
        with self.assertRaises(TaskResultMismatch):
            chores.fail.get_result(chores.echo.enqueue().id)
        with self.assertRaises(InvalidTask):
            chores.echo.using(queue_name="typo")
        with self.assertRaises(TypeError):
            chores.echo.enqueue(object())

    def test_a_job_cannot_name_a_function_that_is_no_task(self):
        chores.echo.enqueue()
        job = co.enqueue("django:os.getpid", co.queue()[0].args)
        run_until_empty()
        assert "os.getpid is not a task" in job.status().error

    def test_checks(self):
        assert default_task_backend.check() == []
        wrong = {"QUEUE": [], "OPTIONS": {"retries": 1, "timeout": "1m"}}
        with self.settings(
            TASKS={"default": {"BACKEND": "coordinator.django.TaskBackend"} | wrong}
        ):
            found = [each.msg for each in default_task_backend.check()]
        assert len(found) == 3
        assert all(map(str.__contains__, found, ["'QUEUE'", "'retries'", "'1m'"]))


@skipUnless(HAS_TASKS, "needs Django 6")
class Committing(TransactionTestCase):
    def test_a_task_goes_with_its_transaction(self):
        with transaction.atomic():
            result = chores.echo.enqueue()
            result.refresh()
            transaction.set_rollback(True)
        with self.assertRaises(TaskResultDoesNotExist):
            result.refresh()
