"""Real processes that are frozen, killed, interrupted, forked, or wrong about the time."""

import signal
import subprocess
import sys

import pytest

from tests.support import wait_until

pytestmark = pytest.mark.slow


WAITER = """
    ticket = co.request("gpu")
    while not co.health().listening:
        time.sleep(0.01)
    say(ticket.id)
    try:
        say(ticket.wait().token)
    except coordinator.TicketLapsed:
        say("lapsed")
"""


def test_a_waiter_frozen_past_its_time_gets_no_usable_grant(program, other, clock, sql):
    with other.acquire("gpu", lease_ttl=600):
        waiter = program(WAITER)
        waiter.hear()
        # The poll that follows its listening would keep the ticket alive, if it came late.
        attached = "select from coordinator._waiting where options ? 'attached'"
        wait_until(lambda: sql.execute(attached).rowcount)
        waiter.send_signal(signal.SIGSTOP)
        clock.advance(31)
    with other.acquire("gpu", timeout=30):
        waiter.send_signal(signal.SIGCONT)
        assert waiter.hear() == "lapsed"


def test_a_grant_that_expired_during_a_freeze_is_not_used(program, other):
    with other.acquire("gpu"):
        waiter = program("co.acquire('gpu').release()", lease_ttl=1.5)
        [first] = wait_until(other.queue)
        waiter.send_signal(signal.SIGSTOP)
    with other.acquire("gpu", timeout=30):
        waiter.send_signal(signal.SIGCONT)
        [second] = wait_until(other.queue)  # it asks again, and waits its turn
    assert waiter.wait(30) == 0
    assert (other.inspect(first.id).state, other.inspect(second.id).state) == (
        "interrupted",
        "completed",
    )


def test_a_thawed_holder_is_refused_everywhere(program, other):
    holder = program(
        """
        import psycopg
        lease = co.acquire("gpu")
        say(lease.token)
        input()
        say(lease.lost)
        for use in (lambda: lease.assert_fence(psycopg.connect(co.dsn)), lease.release):
            try:
                use()
            except coordinator.LeaseLost:
                say("refused")
        """,
        lease_ttl=1.5,
    )
    old_token = holder.hear()
    holder.send_signal(signal.SIGSTOP)
    with other.acquire("gpu", timeout=30) as lease:
        holder.go_on()
        holder.send_signal(signal.SIGCONT)
        assert [holder.hear() for _ in range(3)] == [True, "refused", "refused"]
        assert holder.wait(30) == 0
        assert lease.token > old_token
    assert [row.state for row in other.history()] == ["interrupted", "completed"]


def test_a_killed_waiter_is_passed_over_at_once(program, other, sql):
    with other.acquire("gpu"):
        waiter = program(WAITER, lease_ttl=600)
        id = waiter.hear()
        attached = "select from coordinator._waiting where options ? 'attached'"
        wait_until(lambda: sql.execute(attached).rowcount)
        waiter.kill()
        wait_until(lambda: other.why(id).gate == "owner" or other.inspect(id).state)
    assert other.acquire("gpu", timeout=30)


def test_ctrl_c_withdraws_a_waiter(program, other):
    with other.acquire("gpu"):
        waiter = program(
            "co.acquire('gpu')",
            prelude="import signal; signal.signal(2, signal.default_int_handler)",
        )
        wait_until(other.queue)
        waiter.send_signal(signal.SIGINT)
        waiter.wait(30)
        assert [row.state for row in other.history()] == ["cancelled"]


def test_ctrl_c_is_heeded_when_it_does_not_interrupt_the_wait(program, other):
    with other.acquire("gpu"):
        waiter = program(
            """
            def take_the_signal():
                input()
                time.sleep(0.5)  # for the main thread to fall asleep
                signal.pthread_kill(threading.get_ident(), signal.SIGINT)

            threading.Thread(target=take_the_signal).start()
            co.acquire("gpu")
            """,
            prelude="import signal, threading; signal.signal(2, signal.default_int_handler)",
        )
        wait_until(other.queue)
        waiter.go_on()
        waiter.wait(30)
        assert [row.state for row in other.history()] == ["cancelled"]


INTERRUPTED_START = """
import asyncio, gc, itertools, queue, sys
from coordinator.client.background import Background

async def work():
    started.put(None)
    await asyncio.sleep(600)

def interrupt(frame, event, argument):
    # Not where Python itself mishandles it: in Event.wait, and in a WeakSet's callback.
    if frame.f_code.co_name not in ("_acquire_restore", "_remove") and next(calls) == place:
        raise KeyboardInterrupt

gc.disable()  # Python also swallows what a finalizer raises
for place in itertools.count():
    background, started, calls = Background(), queue.SimpleQueue(), itertools.count()
    try:
        sys.settrace(interrupt)
        background.keep_running(work)
        sys.settrace(None)
        break
    except KeyboardInterrupt:
        background.keep_running(work)
    started.get(timeout=20)
    background.stop(20)
    assert started.empty()
    gc.collect()
print(place)
"""


def test_ctrl_c_anywhere_in_the_start_of_background_work_does_no_harm():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_START], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 10


def test_a_ticket_left_at_exit_is_withdrawn(program, other):
    with other.acquire("gpu"):
        assert program("ticket = co.request('gpu')").wait(30) == 0
        assert [row.state for row in other.history()] == ["cancelled"]


def test_clocks_ten_minutes_off_have_no_effect(program, other):
    code = """
        with co.acquire("gpu") as lease:
            first = lease.deadline
            while lease.deadline < first + 0.9 and not lease.lost:
                time.sleep(0.02)
    """
    skew = """
        import datetime, time
        real = time.time
        time.time = lambda: real() + {0}
        time.time_ns = lambda: int(time.time() * 1e9)
        class Skewed(datetime.datetime):
            now = classmethod(lambda kind, tz=None: kind.fromtimestamp(time.time(), tz))
        datetime.datetime = Skewed
    """
    processes = [program(code, skew.format(offset), lease_ttl=3) for offset in (600, -600)]
    assert [process.wait(60) for process in processes] == [0, 0]
    assert [row.state for row in other.history()] == ["completed", "completed"]


def test_a_forked_child_has_its_own_connections_and_leaves_the_parents_lease_alone(program, other):
    parent = program(
        """
        with co.acquire("gpu") as lease:
            while not co.health().listening:
                time.sleep(0.01)
            if not (child := os.fork()):
                with co.acquire("default") as own:
                    first = own.deadline
                    while own.deadline == first:
                        time.sleep(0.02)
                sys.exit()  # through the parent's `with`, and the interpreter's clean-up
            say(os.waitpid(child, 0)[1])
            input()
            say([lease.lost, co.health().listener_gaps])
        """,
        lease_ttl=3,
    )
    assert parent.hear() == 0
    [held], [childs] = other.leases(), other.history()
    assert (held.resource, childs.resource) == ("gpu", "default")
    assert held.owner != childs.owner
    parent.go_on()
    assert parent.hear() == [False, 0]
    assert parent.wait(30) == 0


@pytest.mark.direct
def test_a_child_does_not_keep_a_dead_parents_connections_open(program, sql):
    parent = program("""
        os.environ["PGAPPNAME"] = "parent"
        lease = co.acquire("gpu")
        input()
        if not os.fork():
            say("forked")
            sys.stdin.read()
            os._exit(0)
        time.sleep(60)
    """)
    connections = """select from pg_stat_activity
        where application_name = 'parent' and datname = current_database()"""
    wait_until(lambda: sql.execute(f"{connections} and query <> ''").rowcount == 3)  # fully open
    parent.go_on()
    parent.hear()
    assert sql.execute(connections).rowcount == 3
    parent.kill()
    wait_until(lambda: sql.execute(connections).rowcount == 0)


@pytest.mark.direct
def test_nor_one_that_was_being_opened_at_the_fork(program, sql):
    parent = program("""
        import psycopg, threading
        os.environ["PGAPPNAME"] = "parent"
        connect, connected, forked = psycopg.connect, threading.Event(), threading.Event()

        def slowly(**settings):
            connection = connect(**settings)
            connected.set()
            forked.wait()
            return connection

        psycopg.connect = slowly
        threading.Thread(target=lambda: say(len(co.resources()))).start()
        connected.wait()
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
        forked.set()
        time.sleep(60)
    """)
    assert parent.hear() > 0
    parent.kill()
    connections = """select from pg_stat_activity
        where application_name = 'parent' and datname = current_database()"""
    wait_until(lambda: sql.execute(connections).rowcount == 0)


def test_importing_loads_no_heavy_library():
    heavy = "alembic sqlalchemy typer rich fastapi httpx pydantic.main"
    code = "import sys, coordinator; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "coordinator.api" in loaded and not set(heavy.split()) & set(loaded)
