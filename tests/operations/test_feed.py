"""The feed misses and repeats nothing, whatever happens to history meanwhile."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator import Coordinator
from tests.kernel.calls import Kernel, refused, seconds
from tests.operations.test_totals import total_everything
from tests.operations.test_usage import clock, usage  # noqa: F401
from tests.promises import frozen
from tests.support.clock import Clock
from tests.support.replication import Pair
from tests.support.server import database, install

pytestmark = pytest.mark.direct
DAY = 86400


class Reader:
    def __init__(self, kernel, cursor=None, **arguments):
        self.kernel, self.cursor, self.arguments, self.rows = kernel, cursor, arguments, []

    def page(self):
        named = {"cursor": self.cursor, **self.arguments}
        places = ", ".join(f"{name} => %s" for name in named)
        *rows, end = self.kernel.rows(f"select * from coordinator.feed({places})", *named.values())
        self.arguments.pop("since", None)
        self.cursor, self.more = end.cursor, end.more
        self.rows += rows
        return [row.id for row in rows]

    def read(self):
        ids = self.page()
        while self.more:
            ids += self.page()
        return ids

    def has_all_history(self):
        self.read()
        everything = self.kernel.rows("select id, attempt from coordinator.history")
        return sorted((row.id, row.attempt) for row in self.rows) == sorted(map(tuple, everything))


def end(kernel, resource="default", **named):
    held = kernel.acquire(resource, **named)
    kernel.release(held.id, held.token)
    return held.id


@pytest.fixture
def other(kernel, dsn):
    """A second connection, and a resource for it."""
    kernel.register_resource("other", capacity=9)
    kernel.maintain()  # makes the day's partition
    other = Kernel(dsn)
    with other.conn:
        yield other


def maintain(kernel):
    kernel.run("update coordinator._housekeeping set next_at = '-infinity'")
    kernel.run("call coordinator.run_maintenance()")


def test_an_open_transaction_holds_nothing_up_and_its_attempt_comes_later(kernel, other):
    reader = Reader(kernel)
    late = end(other.begin(), "other")
    for _ in range(3):
        prompt = end(kernel)
        maintain(kernel)
        assert reader.read() == [prompt]
    other.commit()
    maintain(kernel)
    assert (reader.read(), reader.read()) == ([late], [])
    assert sum(row.attempts for row in usage(kernel)) == 4


def test_maintenance_in_an_old_snapshot_gives_up_no_attempt(kernel, other):
    kernel.run("update coordinator._housekeeping set next_at = '-infinity'")
    other.begin("repeatable read").run("select 1")
    end(kernel)
    other.maintain()
    other.commit()
    maintain(kernel)
    assert [row.attempts for row in usage(kernel)] == [1]


def test_rollbacks_leave_gaps_that_maintenance_closes(kernel, clock, other):  # noqa: F811
    kept = []
    for _ in range(120):
        end(other.begin(), "other")
        other.run("rollback")
        kept.append(end(kernel))
    reader = Reader(kernel)
    assert reader.read() == kept[:100]
    assert len(reader.cursor) < 3000
    clock.advance(601)
    with refused("CO009", "run maintenance"):
        reader.read()
    maintain(kernel)
    assert reader.read() == kept[100:]
    assert len(reader.cursor) < 200


def test_writers_that_commit_out_of_order_or_not_at_all(kernel, dsn):
    def write(name):
        dice, writer = random.Random(name), Kernel(dsn)
        with writer.conn:
            for _ in range(60):
                end(writer.begin(), name)
                writer.run("select pg_sleep(%s)", dice.random() / 200)
                writer.run(dice.choice(["commit", "commit", "rollback"]))

    for name in "abc":
        kernel.register_resource(name, capacity=1)
    kernel.maintain()
    reader = Reader(kernel, page_size=3)
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, name) for name in "abc"]
        while not all(each.done() for each in writers):
            reader.page()
            maintain(kernel)
        for each in writers:
            each.result()
    assert reader.has_all_history()
    assert sum(row.attempts for row in usage(kernel)) == len(reader.rows) > 90


@pytest.mark.parametrize("back", [60, 3 * DAY])
def test_a_clock_that_is_set_back(kernel, clock, back):  # noqa: F811
    start = clock.now
    for _ in range(5):
        end(kernel)
        clock.advance(DAY)
        maintain(kernel)
    total_everything(kernel, clock)
    whole, recent = Reader(kernel), Reader(kernel, since=clock.now)
    assert (len(whole.read()), recent.read()) == (5, [])
    clock.advance(-back)
    early = end(kernel)
    clock.advance(back + DAY)
    for _ in range(2):
        assert [row.attempts for row in usage(kernel, since=start)] == [6]
        total_everything(kernel, clock)
    assert whole.read() == recent.read() == [early]


def test_attempts_that_move_to_the_archive_come_once(kernel, clock):  # noqa: F811
    ids = [end(kernel) for _ in range(4)]
    reader = Reader(kernel, page_size=2)
    assert reader.page() == ids[:2]
    clock.advance(2 * DAY)
    total_everything(kernel, clock)
    assert kernel.value("select count(*) from coordinator._archive") == 4
    assert reader.read() == ids[2:]


def test_erasure_feeds_nothing_again_and_changes_no_sum(kernel, clock, dsn):  # noqa: F811
    start = clock.now
    for _ in range(2):
        held = kernel.acquire("default", tenant="acme", options={"submitted_by": "ann@x"})
        clock.advance(10)
        kernel.release(held.id, held.token, usage={"usd": 1, "note": "private"})
    total_everything(kernel, clock)
    reader = Reader(kernel, page_size=1)
    reader.page()
    window = {"since": start + seconds(15), "until": clock.now, "group_by": ["tenant", "user"]}
    before = usage(kernel, **window)
    with Coordinator(dsn) as co:
        co.erase(tenant="acme")
    assert reader.read() == [held.id]
    assert reader.rows[-1].usage == {"usd": 1}
    assert usage(kernel, **window) == before != []


def test_retention_is_an_error_only_for_a_cursor_that_it_has_passed(kernel, clock):  # noqa: F811
    kernel.set_retention("1 day")
    start, _ = clock.now, (end(kernel), end(kernel))
    behind, current, filtered = Reader(kernel, page_size=1), Reader(kernel), Reader(kernel)
    filtered.arguments["tenants"] = ["nobody"]
    behind.page(), current.read(), filtered.read()
    clock.advance(3 * DAY)
    later = end(kernel)
    total_everything(kernel, clock)
    for reader in (behind, Reader(kernel, since=start)):
        with refused("CO040", "retention"):
            reader.read()
    assert current.read() == Reader(kernel).read() == [later]
    assert filtered.read() == []


def test_a_snapshot_from_before_a_partition_was_dropped_is_refused(kernel, clock, other):  # noqa: F811
    kernel.set_retention("1 day")
    reader = Reader(other)
    reader.read()
    end(kernel)
    clock.advance(3 * DAY)
    other.begin("repeatable read").run("select 1")
    total_everything(kernel, clock)
    with refused("40001"):
        reader.read()
    other.run("rollback")
    with refused("CO040"):
        reader.read()


def test_since_leaves_out_what_is_older_and_not_what_has_yet_to_commit(kernel, clock, other):  # noqa: F811
    for step in (3600, 30, 1):
        end(kernel)
        clock.advance(step)
    late, prompt = end(other.begin(), "other"), end(kernel)
    reader = Reader(kernel, since=clock.now, page_size=1)
    assert reader.read() == [prompt]
    other.commit()
    assert reader.read() == [late]


def test_filters_and_large_attempts_shorten_a_page_and_lose_nothing(kernel):
    ids = [end(kernel, tenant=tenant) for tenant in "abaab"]
    reader = Reader(kernel, tenants=["a"], page_size=2)
    assert (reader.page(), reader.read()) == ([ids[0], ids[2]], [ids[3]])
    large = [kernel.enqueue("large", {"text": "x" * 1_000_000}) for _ in range(10)]
    for id in large:
        kernel.cancel(id)
    reader = Reader(kernel, tasks=["large"])
    assert (reader.page(), reader.read()) == (large[:9], large[9:])


def test_a_bad_cursor_or_argument_is_refused(kernel):
    end(kernel)
    reader = Reader(kernel)
    reader.read()
    good = reader.cursor
    changed = good[:20] + ("A" if good[20] != "A" else "B") + good[21:]
    for cursor in ("", "17", "1.e30.0", "1.W10.0", "1.é.0", good[:-1], changed, good * 9999):
        with refused("22023", "is not a cursor"):
            Reader(kernel, cursor).page()
    for sqlstate, message, arguments in [
        ("22023", "give one", {"cursor": good, "since": "2030-01-01"}),
        ("22023", "future", {"since": "2999-01-01"}),
        ("22023", "from 1 to 10000", {"page_size": 0}),
        ("CO009", "from 1 to 10000", {"page_size": 10_001}),
        ("CO001", "unknown resource", {"resources": ["gpus"]}),
    ]:
        with refused(sqlstate, message):
            Reader(kernel, **arguments).page()


def test_a_reader_gets_no_payloads(kernel, dsn_as):
    kernel.cancel(kernel.enqueue("work", {"secret": 1}))
    for level, args in (("reader", None), ("worker", {"secret": 1})):
        reader = Reader(Kernel(dsn_as(level)))
        with reader.kernel.conn:
            reader.kernel.begin().run("set transaction read only")
            reader.read()
            assert [row.args for row in reader.rows] == [args]
            assert not reader.kernel.value("select current_setting('coordinator.payloads', true)")


@pytest.mark.slow
def test_a_cursor_goes_on_in_a_restored_dump_unless_it_has_read_more(kernel, dsn, server_dsn):
    ids = [end(kernel) for _ in range(3)]
    behind, ahead = Reader(kernel, page_size=1), Reader(kernel)
    behind.page()
    dump = frozen.dump(dsn)
    end(kernel)
    ahead.read()
    with database(server_dsn, direct=True) as copy:
        frozen.restore(copy, dump)
        behind.kernel = ahead.kernel = restored = Kernel(copy)
        with restored.conn:
            for _ in ("its position is unused", "and used again"):
                with refused("CO041", "restore"):
                    ahead.read()
                ids.append(end(restored))
            assert behind.read() == ids[1:]


@pytest.mark.slow
def test_on_a_standby_and_through_a_crash_and_a_failover(open_folder):
    pair = Pair(open_folder, synchronous=False)
    try:
        install(pair.primary.dsn)
        pair.add_standby()
        primary, standby = Kernel(pair.primary.dsn), Kernel(pair.standby.dsn)
        copied, original = Reader(standby), Reader(primary)
        first = end(primary)
        pair.catch_up()
        assert copied.read() == [first]
        pair.cut_standby_off()
        lost = end(primary)
        assert original.read() == [first, lost]
        original.kernel = standby
        assert original.read() == []  # the standby may only be late
        pair.fail_over()
        later = end(standby)
        assert copied.read() == [later]
        with refused("CO041", "failover"):
            original.read()

        end(standby.begin())
        pair.primary.crash()
        pair.primary.start()
        copied.kernel = restarted = Kernel(pair.primary.dsn)
        last = end(restarted)
        assert copied.read() == [last]
        for each in (primary, standby, restarted):
            each.conn.close()
    finally:
        for server in pair.servers:
            server.stop()


@pytest.mark.slow
@pytest.mark.usefixtures("template")  # which makes the roles that the dump names
def test_history_from_before_an_upgrade_is_fed_and_summed(empty_dsn):
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    kernel = Kernel(empty_dsn)
    with kernel.conn:
        # As if maintenance had reached the middle of it.
        times = kernel.column("select finished_at from coordinator.history order by 1")
        kernel.run("truncate coordinator._hourly")
        kernel.run("update coordinator._housekeeping set totalled_to = '-infinity'")
        kernel.run("set search_path = coordinator")
        kernel.run("select _total_up_to(%s)", times[-1])
        frozen.reinstall(empty_dsn)
        clock = Clock(kernel.conn)
        clock.advance((times[-1] - clock.now).total_seconds() + 60)
        numbered = kernel.column("select distinct feed_position > 0 from history")
        assert set(numbered) == {None, True}
        for size in (1, 3, 1000):
            assert Reader(kernel, page_size=size).has_all_history()
        tasks = ["embed"]
        assert sorted(Reader(kernel, tasks=tasks, page_size=1).read()) == kernel.column(
            "select id from history where task = any(%s) order by id", tasks
        )
        assert len(Reader(kernel, since=times[1]).read()) == sum(at >= times[1] for at in times)
        for _ in range(2):
            assert sum(row.attempts for row in usage(kernel, since="2000-01-01")) == len(times)
            total_everything(kernel, clock)
        assert kernel.value("select undetailed_to is null from _housekeeping")
        window = usage(kernel, since=times[0], until=times[-1])
        assert sum(row.attempts for row in window) == sum(at < times[-1] for at in times)


@pytest.mark.slow
def test_since_is_refused_where_retention_had_passed_before_an_upgrade(empty_dsn):
    frozen.restore(empty_dsn, frozen.read(frozen.RELEASES / "0.1.0", "database.sql"))
    kernel = Kernel(empty_dsn)
    with kernel.conn:
        kernel.run("set search_path = coordinator")
        oldest = kernel.value("select min(finished_at) from history")
        gone = oldest - seconds(40 * DAY)
        kernel.run(
            """insert into _hourly
            select _hour(%s), min(id), '', '', 1, 1, 0, 0, 0, '0', '0', 0, 0 from _resource""",
            gone,
        )
        frozen.reinstall(empty_dsn)
        Clock(kernel.conn).advance(max((oldest - kernel.value("select _now()")).total_seconds(), 0))
        with refused("CO040", "retention has removed"):
            Reader(kernel, since=gone).read()
        assert Reader(kernel, since=gone + seconds(3600)).has_all_history()
        assert Reader(kernel).has_all_history()
