"""`coordinator runner`, registered by hand, as a real process."""

import signal

import pytest

from coordinator import JobCancelled, JobFailed, JobTimedOut, Unauthenticated
from tests.support import wait_until
from tests.support.command import run_inline

ONCE = {"max_attempts": 1, "deploy_wait": 0}


def output(yard, job):
    [(stored,)] = yard.sql.execute("select coordinator.read_output(%s)", [job.id])
    streams = {"stdout": "", "stderr": "", "truncated": stored.get("truncated")}
    for chunk in stored.get("chunks", ()):
        streams[chunk["stream"]] += chunk["text"]
    return streams


@pytest.mark.slow
def test_it_runs_tasks_with_all_that_a_worker_offers(yard):
    runner = yard.runner()
    unmatched = yard.enqueue("square", ["gpu"], n=1)
    assert yard.enqueue("square", ["big"], n=3).result(60) == 9
    assert (
        yard.enqueue("second_time_lucky", options={"max_attempts": 2, "backoff": 0}).result(60) == 1
    )
    family = yard.co.enqueue("parent", {"labels": ["big"]}, labels=["linux"], tenant=yard.workspace)
    assert family.result(60) == 49

    chatter = yard.enqueue("chatter")
    chatter.result(60)
    assert output(yard, chatter) == {
        "stdout": "héllo\n",
        "stderr": "oh\\x00no\n",
        "truncated": False,
    }
    assert "héllo" in runner.log()
    told = "".join(yard.enqueue("complains", options=ONCE).logs(follow=True))
    assert (told.count("WARNING app: about to fail\n"), told.count("Traceback")) == (1, 1)
    assert told.endswith("ValueError: as promised\n")

    seen = yard.enqueue("environment").result(60)
    assert seen["COORDINATOR_DSN"] == yard.url
    assert seen["COORDINATOR_API_TOKEN"].startswith("co_at_")
    with pytest.raises(Unauthenticated):
        yard.co.authority(seen["COORDINATOR_API_TOKEN"])

    for task, args, cause in [
        ("square", {"n": "many"}, "valid integer"),
        ("absent", {}, "has no task 'absent'"),
        ("shell", {"command": "true"}, "without --shell"),
    ]:
        with pytest.raises(JobFailed, match=cause):
            yard.enqueue(task, options=ONCE, **args).result(60)
    with pytest.raises(JobTimedOut):
        yard.hold(options=ONCE | {"timeout": 0.05}).job.result(60)

    assert yard.co.inspect(unmatched.id).status == "queued"
    runner.terminate()
    assert runner.wait(30) == 0
    assert "co_" not in runner.log()


@pytest.mark.slow
def test_a_job_enqueued_by_name_gets_its_tasks_retry_settings(yard):
    yard.runner()
    jobs = [
        yard.enqueue("stubborn"),
        yard.enqueue("stubborn", options={"max_attempts": 2}),
        yard.enqueue("only_once", die=False),
        wrong := yard.enqueue("wrongly_declared"),
    ]
    assert [job.wait(60).state for job in jobs] == ["failed"] * 4
    assert [len(yard.attempts(job)) for job in jobs] == [4, 2, 1, 1]
    assert "max_attempts" in wrong.wait().error

    died = yard.enqueue("only_once", options={"lease_ttl": 2}, die=True)
    assert died.wait(60).state == "interrupted"
    assert yard.attempts(died) == [("interrupted", "lease_expired")]


@pytest.mark.slow
def test_it_runs_shell_commands_and_shows_their_output_as_it_comes(yard):
    runner = yard.runner("--shell", "--max-jobs=3")
    script = (
        "echo $COORDINATOR_ID; until [ -e go ]; do sleep 0.01; done; echo bad >/dev/stderr; exit 3"
    )
    job = yard.enqueue("shell", options=ONCE, command=script)
    wait_until(lambda: output(yard, job)["stdout"] == f"{job.id}\n", 60)
    (yard.folder / "go").touch()
    with pytest.raises(JobFailed, match="exit status 3"):
        job.result(60)
    assert output(yard, job)["stderr"] == "bad\n"
    line = yard.enqueue("shell:nightly", command="echo kept")
    assert line.result(60)["stdout"] == "kept\n"
    submitted = yard.co.submit(
        ["printf", r"%s\377", "a b"], labels=["linux"], tenant=yard.workspace, directory=None
    )
    assert submitted.result(60) == {"status": 0}
    assert b"".join(chunk.data for chunk in submitted.logs()) == b"a b\xff"
    assert runner.wait(30) == 0


def test_mistakes_are_named(site, yard):
    token = {"COORDINATOR_API_TOKEN": "co_mrt_wrong"}
    managed = {"COORDINATOR_BOOTSTRAP_TOKEN": "co_boo_wrong"}
    for arguments, env, status, cause in [
        (["--labels=a"], token, 2, "MODULE:ATTR"),
        (["--shell"], token, 2, "--labels"),
        (["--shell", "--labels=a"], token, 1, "--url"),
        (["--shell", "--labels=a", "--processes"], token, 2, "--processes: it has no effect"),
        (["--shell", "--labels=a", "--dsn=dbname=x"], token, 2, "name the service once"),
        (["--shell", "-l", "a", "--url", site.url, "--max-jobs=2"], managed, 2, "for one job"),
        (["--shell", "--labels=a", "--url", site.url], {}, 1, "token create --kind runner"),
    ]:
        assert cause in run_inline(["runner", *arguments], status, env).stderr
    refused = yard.start("runner", "--shell", "--labels=a", **token)
    assert refused.wait(60) == 1
    assert "refused the token" in refused.log()


@pytest.mark.slow
def test_child_processes_and_floods_of_output(yard):
    yard.runner()
    for _ in range(2):  # the second must not act with the first one's token
        job = yard.enqueue("apart")
        assert job.result(60) == job.id
        assert output(yard, job)["stdout"] == "from a child\n"
    flood = yard.enqueue("chatter", size=20 << 20)
    flood.result(100)
    stored = output(yard, flood)
    assert stored["truncated"]
    assert 15 << 20 < len(stored["stdout"]) <= 16 << 20


@pytest.mark.slow
def test_it_renews_and_hears_of_cancellation_and_of_a_lost_lease(yard):
    runner = yard.runner()
    held = yard.hold(options={"lease_ttl": 4})
    held.runner()

    def expiry():
        return next(lease.expires_at for lease in yard.co.leases() if lease.id == held.id)

    first = expiry()
    wait_until(lambda: expiry() > first)
    yard.co.cancel(held.id)
    with pytest.raises(JobCancelled):
        held.job.result(60)

    frozen = yard.hold(options=ONCE | {"lease_ttl": 2})
    frozen.runner().suspend()
    wait_until(lambda: yard.attempts(frozen) == [("interrupted", "lease_expired")])
    runner.send_signal(signal.SIGCONT)
    assert yard.enqueue("square", n=2).result(60) == 4
    assert "lease was lost" in runner.log()


@pytest.mark.slow
def test_sigterm_lets_the_job_finish_and_then_gives_it_back_unspent(yard):
    runner, held = yard.runner(), yard.hold()
    held.runner().terminate()
    following = yard.enqueue("square", ["big"], n=2)
    held.release()
    assert runner.wait(30) == 0
    assert (yard.attempts(held), yard.attempts(following)) == ([("completed", None)], [])
    yard.co.cancel(following.id)

    for task in ("hold", "deaf"):
        runner, held = yard.runner("--grace=0"), yard.hold(task, options=ONCE)
        held.runner().terminate()
        assert runner.wait(30) == 0
        assert yard.attempts(held) == [("interrupted", "shutdown")]
        assert yard.co.cancel(held.id).status == "cancelled"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["signals_another_thread", "signals_under_a_lock"])
def test_a_signal_is_heeded_wherever_it_lands(yard, task):
    runner = yard.runner()
    yard.enqueue(task).result(60)
    assert runner.wait(20) == 0


@pytest.mark.slow
def test_repeated_sigterms_do_not_stop_a_job_from_being_given_back(yard):
    runner, held = yard.runner("--grace=0"), yard.hold("deaf", options=ONCE)
    held.runner()
    wait_until(lambda: runner.terminate() or runner.poll() is not None)
    assert (runner.returncode, yard.attempts(held)) == (0, [("interrupted", "shutdown")])
    yard.co.cancel(held.id)


@pytest.mark.slow
def test_it_registers_again_when_its_session_ends_and_leaves_when_revoked(yard):
    runner = yard.runner()
    yard.enqueue("square", n=1).result(60)
    mine = "workspace_id = (select id from coordinator.workspaces where name = %s)"
    expire = f"update coordinator._token set expires_at = now() where kind = 'session' and {mine}"
    yard.sql.execute(expire, [yard.workspace])
    for n in (2, 3):  # the first may go to the poll that was already waiting
        yard.enqueue("square", n=n).result(60)
    assert runner.log().count("registered") == 2
    revoke = f"select coordinator.revoke_token(id) from coordinator.tokens where {mine}"
    yard.sql.execute(revoke, [yard.workspace])
    yard.enqueue("square", n=4)
    assert runner.wait(60) == 1
    assert "revoked" in runner.log()


@pytest.mark.slow
def test_a_thread_that_outlasts_its_time_limit_makes_the_runner_start_afresh(yard):
    runner = yard.runner()
    stuck = yard.hold("deaf", options=ONCE | {"timeout": 0.5, "stop_grace": 0})
    with pytest.raises(JobTimedOut):
        stuck.job.result(60)
    assert yard.enqueue("square", n=3).result(60) == 9
    runner.terminate()
    assert runner.wait(30) == 0


SAVES = "trap 'sleep 4; echo > saved; exit' TERM; echo > started; sleep 600 & wait"


@pytest.mark.slow
def test_a_command_saves_its_work_before_a_runner_that_shuts_down_gives_it_back(yard):
    runner = yard.runner("--shell", "--grace=0")
    job = yard.enqueue("shell", command=SAVES)
    wait_until((yard.folder / "started").exists, 60)
    runner.terminate()
    assert wait_until(lambda: yard.attempts(job), 60) == [("interrupted", "shutdown")]
    assert (yard.folder / "saved").exists()
    assert runner.wait(30) == 0
    yard.co.cancel(job.id)


@pytest.mark.slow
def test_a_command_gets_its_attempts_token_and_no_other_credential(site, yard):
    secrets = {"COORDINATOR_DSN": site.dsn, "PGPASSWORD": "hunter2", "SPARE": yard.token("client")}
    token = {"COORDINATOR_API_TOKEN": yard.token("runner")}
    yard.start("runner", "--shell", "-l", "linux", MINE="kept", **secrets, **token)
    seen = yard.enqueue("shell:x", command="env").result(60)["stdout"]
    assert [value for value in (secrets | token).values() if value in seen] == []
    assert {"MINE=kept", f"COORDINATOR_DSN={yard.url}"} <= set(seen.splitlines())
    assert "COORDINATOR_API_TOKEN=co_at_" in seen
    with pytest.raises(JobFailed, match="left running"):
        yard.enqueue("shell", options=ONCE, command="sleep 600 &").result(60)


@pytest.mark.slow
def test_a_preempted_job_gives_way_and_runs_again(yard):
    yard.co.register_resource(yard.workspace, capacity=1)
    runner = yard.runner()
    options = {"resource": yard.workspace, "preemptible": True, "stop_grace": 0.1}
    held = yard.hold(options=ONCE | options)
    held.runner()
    yard.co.acquire(yard.workspace, priority=1000, timeout=60).release()
    held.job.result(60)
    assert yard.attempts(held.job) == [("interrupted", "preempted"), ("completed", None)]
    assert "preempted by more urgent work" in runner.log()
