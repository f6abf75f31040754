"""Payloads that are kept for less time than history."""

import pytest
from psycopg.types.json import Jsonb

from coordinator import Erased
from tests.erasure.marked import Marked, maintain_until, places, set_up, take
from tests.kernel.calls import refused

HOUR = 3600


@pytest.fixture
def acme(kernel, clock):
    set_up(kernel)
    kernel.set_retention(payloads="1 hour")
    return Marked(kernel, "acme", "MARKER")


def erased(kernel):
    query = "select distinct id from coordinator.history where erased_by = 'retention' order by id"
    return kernel.column(query)


def catch_up(kernel, clock, seconds):
    """Lets time pass, and maintenance go through all that is then due."""
    clock.advance(seconds)
    query = """select payloads_erased_to >= coordinator._now() - payloads * 1.1
        and not exists (select from coordinator._kept_payload where not needed)
        from coordinator.retention"""
    maintain_until(kernel, lambda: kernel.value(query))


def test_payloads_go_and_what_a_plain_reader_sees_stays(acme, kernel, clock, co, dsn_as, connect):
    root, failed, *_ = acme.ended()
    reader = connect(dsn_as("reader"))
    query = """select to_jsonb(ended) - '{usage, erased_at, erased_by}'::text[]
        from coordinator.history ended order by id, attempt"""
    before = reader.execute(query).fetchall()
    catch_up(kernel, clock, HOUR - 1)
    assert erased(kernel) == []
    catch_up(kernel, clock, HOUR)
    assert reader.execute(query).fetchall() == before
    assert places(kernel, "MARKER") == {
        *("_history.options", "_history.cause", "_key.key"),  # a key lasts for its key_ttl
        *("_execution.ids", "_execution.cause", "_execution.claim_key", "_event.payload"),
    }
    assert next(co.history(id=failed)).error == "ValueError"
    with pytest.raises(Erased, match="past their retention"):
        co.job(root).result()
    with pytest.raises(Erased, match="cannot be retried"):
        co.retry(failed)

    co.erase(ids=[root, failed, *_])
    assert places(kernel, "MARKER") == set()


def test_a_live_job_keeps_its_children_and_steps_until_it_has_ended(acme, kernel, clock):
    parent = acme.start("parent")
    kernel.record_step(*parent, "step", acme.text)
    child = kernel.spawn(*parent, "key", "child").child
    kernel.release(*take(kernel, "child"), result=acme.text)
    kernel.sleep(*parent, "nap", "5 hours")
    kernel.release(*parent, "suspended")
    catch_up(kernel, clock, 6 * HOUR)
    assert erased(kernel) == []

    parent = take(kernel, acme.task("parent"))
    assert kernel.child_outcomes(*parent, "key").result == acme.text
    assert kernel.recorded_steps(*parent, "step").result == acme.text
    kernel.release(*parent, "failed")
    kernel.cancel(parent[0])
    catch_up(kernel, clock, HOUR / 2)  # it can still be retried
    assert erased(kernel) == []
    catch_up(kernel, clock, HOUR)
    assert erased(kernel) == [parent[0], child]


def test_a_round_of_maintenance_erases_a_bounded_number(acme, kernel, clock):
    worker = kernel.worker("bulk", ["default"], ["bulk"])
    for _ in range(3):
        kernel.enqueue_many("bulk", Jsonb([acme.text] * 1000))
        worker.exchange(worker.exchange(want=1000))
        clock.advance(1)
    clock.advance(2 * HOUR)
    maintain_until(kernel, lambda: erased(kernel))
    assert len(erased(kernel)) < 3000
    catch_up(kernel, clock, 0)
    assert len(erased(kernel)) == 3000


def test_it_is_off_by_default_and_never_longer_than_history(kernel, cli, tmp_path):
    assert kernel.value("select payloads = history from coordinator.retention")
    for wrong in ("31 days", "59 seconds"):
        with refused("22023", "from 1 minute to that of history"):
            kernel.set_retention(payloads=wrong)
    assert "payloads 7d" in " ".join(cli("db", "retention", "--payloads=7d").stdout.split())
    (tmp_path / "settings.toml").write_text('[retention]\nhistory = "90d"\npayloads = "45 days"')
    assert "payload_retention" in cli("apply", "settings.toml").stdout
    assert kernel.value("select payloads from coordinator.retention").days == 45
    kernel.set_retention(history="2 days")
    assert kernel.value("select payloads from coordinator.retention").days == 2
