"""Run by `manage.py test` and by pytest-django."""

import os
from datetime import timedelta
from io import StringIO

import elder
from asgiref.sync import async_to_sync
from django.core.exceptions import SynchronousOnlyOperation
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase
from django.utils import timezone

from coordinator import AsyncCoordinator, ConfigurationError, UnknownResource
from coordinator.django import co, outside_transaction
from coordinator.django.testing import (
    Unfinished,
    arun_until_empty,
    clock,
    run_for,
    run_until_empty,
)
from probe import tasks
from probe.models import Note


class Anywhere:
    def setUp(self):
        """Each test shows that the one before left nothing."""
        assert connection.settings_dict["NAME"].startswith("test_")
        assert (co.queue(), list(co.history()), tasks.texts()) == ([], [], [])
        assert abs(clock.now - timezone.now()) < timedelta(seconds=30)
        assert {each.name for each in co.resources()} - {"mail"} == {
            *("default", "narrow", "from_a_migration")
        }

    def tearDown(self):
        tasks.write.enqueue("left behind")
        co.register_resource("left_behind", 1)
        clock.advance(timedelta(days=2))

    def test_handlers_and_the_test_see_each_others_rows(self):
        Note.objects.create(text="a")
        plain, awaited = tasks.write.enqueue("b"), tasks.awrite.enqueue("c")
        apart, elders = tasks.write_apart.enqueue("d"), elder.double.enqueue(2)
        assert tasks.texts() == ["a"]
        run_until_empty()
        assert (plain.result(), awaited.result()) == (["a", "b"], ["a", "b", "c"])
        assert apart.result()["texts"] == ["a", "b", "c", "d"]
        assert (apart.result()["pid"] == os.getpid()) == isinstance(self, TestCase)
        assert tasks.texts() == ["a", "after d", "b", "c", "d"]
        assert elders.result() == 4

    def test_a_job_goes_with_its_transaction(self):
        with transaction.atomic():
            kept = tasks.write.enqueue("kept")
            assert kept.status().status == "queued"
            with self.assertRaises(UnknownResource):  # and the transaction goes on
                tasks.write.options(resource="typo").enqueue("refused")
            with transaction.atomic():
                tasks.write.enqueue("plain")
                tasks.write.enqueue_many([{"text": "many"}])
                async_to_sync(tasks.write.aenqueue)("async")
                async_to_sync(AsyncCoordinator().enqueue)("write", {"text": "by name"})
                elder.double.enqueue(1)
                co.signal(kept.id, "go")
                transaction.set_rollback(True)
        assert [each.id for each in co.queue()] == [kept.id]
        assert co.signal(kept.id, "go")  # which is no repeat

    def test_a_handler_has_transactions_of_its_own(self):
        job, start = tasks.stumble.enqueue(), clock.now
        tasks.leave_open.enqueue()
        run_until_empty()
        assert [each.state for each in co.history(id=job.id)] == ["failed", "failed", "completed"]
        assert tasks.texts() == ["attempt 3", "committed 3", "enqueued by 3", "step"]
        assert clock.now - start > timedelta(hours=1)

    def test_one_handlers_rollback_undoes_nothing_of_anothers(self):
        jobs = tasks.slow_transaction.enqueue_many(
            [{"text": str(n), "fail": n % 2 == 0} for n in range(4)]
        )
        run_until_empty(concurrency=3)
        assert tasks.texts() == ["1", "3"]
        assert [job.status().state for job in jobs] == ["failed", "completed"] * 2

    def test_time_moves_as_far_as_asked(self):
        tasks.write.options(delay=timedelta(days=3), resource="narrow").enqueue("late")
        run_for(timedelta(days=2))
        assert tasks.texts() == []
        run_for(timedelta(days=2))
        assert tasks.texts() == ["late"]
        co.enqueue("typo")
        with self.assertRaisesRegex(Unfinished, "no live worker runs"):
            run_until_empty()

    async def test_async(self):
        await Note.objects.acreate(text="a")
        job = await tasks.awrite.aenqueue("b")
        await tasks.write.aenqueue("c")
        with self.assertRaisesRegex(SynchronousOnlyOperation, "aenqueue"):
            tasks.write.enqueue("blocking")
        await arun_until_empty()
        assert await job.result() == ["a", "b"]
        assert await Note.objects.acount() == 3

    def test_commands(self):
        tasks.write.enqueue("a")
        call_command("coordinator", "queue", "--json", stdout=(printed := StringIO()))
        assert '"write"' in printed.getvalue()
        with self.assertRaises(CommandError):
            call_command("coordinator", "resource", "pause", "typo", stderr=StringIO())
        co.work(until_empty=True, handle_signals=False)
        assert tasks.texts() == ["a"]


class InOneTransaction(Anywhere, TestCase):
    def test_a_time_limit_does_not_break_the_shared_connection(self):
        job = tasks.query_for_ever.enqueue()
        run_until_empty()
        assert job.status().cause == "timeout"

    def test_waiting_for_a_job_that_nothing_runs_is_refused(self):
        with self.assertRaisesRegex(ConfigurationError, "run_until_empty"):
            tasks.write.enqueue("a").result()


class Committing(Anywhere, TransactionTestCase):
    def test_a_job_can_outlive_a_rollback(self):
        with transaction.atomic():
            with outside_transaction():
                job = tasks.write.enqueue("a")
            transaction.set_rollback(True)
        assert [each.id for each in co.queue()] == [job.id]


class WithoutPostMigrate(TransactionTestCase):
    available_apps = ("probe",)

    def test_one(self):
        assert co.queue() == []
        tasks.write.enqueue("a")

    test_two = test_one


class WithClassData(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.job_id = tasks.write.enqueue("a").id

    def test_one(self):
        assert [each.id for each in co.queue()] == [self.job_id]
        run_until_empty()
        assert tasks.texts() == ["a"]

    test_two = test_one


class WithoutDatabase(SimpleTestCase):
    def test_an_enqueue_is_refused(self):
        with self.assertRaisesRegex(Exception, "not allowed"):
            tasks.write.enqueue("a")


# As the tests are found, the settings still name the real database.
if not connection.settings_dict["NAME"].startswith("test_"):
    with SimpleTestCase().assertRaisesRegex(Exception, "not a test database|not allowed"):
        tasks.write.enqueue("on import")
