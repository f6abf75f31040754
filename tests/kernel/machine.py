"""A state machine that makes the same calls on the database and on the model."""

import contextlib
from math import inf

import psycopg
from psycopg.types.json import Jsonb

from tests.kernel.calls import refused, seconds
from tests.kernel.key_model import stand_in
from tests.kernel.model import WORKER_TTL, Model, Request, Worker
from tests.kernel.order_model import describe, passed_over
from tests.kernel.referee import STATES, Referee, at
from tests.kernel.scene import ATTACHED, HOSTS, TASKS, Scene

# No view shows the alarm, and `wake_in` tells only the one owner who is to answer it.
ALARMED = """
    select name from coordinator._resource r join coordinator._ledger l on l.resource_id = r.id
    where least(due_at, alarm_at) <= coordinator._now()"""
LAST_ID = "select currval('coordinator._request_id')"  # a merged enqueue's, should it become a job


class Traced:
    """Prints each call, for pytest to show if the test fails."""

    def __init__(self, kernel):
        self._kernel, self.rows = kernel, kernel.rows

    def __getattr__(self, function):
        def call(*positional, **named):
            shown = [each.obj if isinstance(each, Jsonb) else each for each in positional]
            print(f"{function}{tuple(shown)} {named or ''}")
            answer = getattr(self._kernel, function)(*positional, **named)
            print(f"    {answer}"[:200])
            return answer

        return call


class AdmissionMachine:
    def __init__(self, shared, gates, seed):
        self.kernel = Traced(shared.empty())
        self.scene = scene = Scene(self.kernel, gates, seed)
        self.gates, self.maybe, self.pick = scene.gates, scene.maybe, scene.pick
        self.model = Model(scene.resources)
        self.referee = Referee(self.kernel, self.model)
        self.requests, self.joined, self.listeners = self.model.requests, 0, {}
        self.caller = Traced(shared.other(0))  # whose transaction stays open for a while
        self.uncommitted = None
        for name in scene.resources:
            self.join(name)
        for index, owner in enumerate(ATTACHED if "owners" in gates else ()):
            self.listeners[owner] = shared.other(1 + index)
            self.listeners[owner].attach(owner)

    def run(self, steps):
        try:
            for _ in range(steps):
                self.step()
                if self.maybe(0.3):
                    self.referee.check_views()
            self.drain()
        except AssertionError:
            print(describe(self.model))
            raise
        finally:
            self.caller.run("rollback")
            for listener in self.listeners.values():
                listener.run("select pg_advisory_unlock_all()")

    def any_request(self):
        live = self.model.live()
        return self.pick(*(live if live and self.maybe(0.8) else self.requests))

    def any_token(self):
        """Mostly a token that holds a lease, and sometimes one that did."""
        held = [(lease.request, lease.token) for lease in self.model.leases]
        past = [(ended.request, ended.token) for ended in self.model.history if ended.token]
        return self.pick(*(held if held and self.maybe(0.85) else held + past))

    def step(self):
        model = self.model
        has_tokens = model.leases or any(ended.token for ended in model.history)
        is_short = len(model.waiting) < 8 * self.scene.scale
        chances = {
            self.acquire: 5 if is_short else 1,
            self.enqueue: 4 if is_short else 1,
            self.exchange: 6 * bool(model.workers),
            self.release: 5 * bool(has_tokens),
            self.renew: 1 * bool(has_tokens),
            self.ask: 2 * bool(self.requests),
            self.cancel: 1.5 * bool(self.requests),
            self.retry: 0.7 * bool(self.requests),
            self.advance: 3,
            self.recover: 0.5,
            self.crash: 0.7 * bool(model.workers),
            self.configure: 2,
            self.join: 1 * (len(model.workers) < 3),
            self.leave: 0.3 * bool(model.workers),
            self.come_or_go: 3 * bool(self.listeners),
            self.enqueue_again: 4 * any(r.unique_key for r in self.requests),
            self.commit: 1.5 * bool(self.uncommitted),
        }
        self.scene.dice.choices(list(chances), list(chances.values()))[0]()

    def new_request(self, task):
        request = self.scene.new_request(task)
        if "also" in request.options:
            self.recover()  # see `advance`
        return request

    def any_key(self):
        return self.pick("k1", "k2") if self.maybe(0.2) else None

    def refusals(self, request, is_new, first):
        draining = [
            name for name in request.needs if self.model.resources[name].state == "draining"
        ]
        applies = {
            "22023": self.model.can_never_run(request),
            "CO014": first is not None and first.task != request.task,
            "CO003": any(is_new or name != request.resource for name in draining),
        }
        return {sqlstate for sqlstate, does in applies.items() if does}

    def submit(self, call, refusals, may_be_full=False):
        try:
            answer = call()
        except psycopg.Error as error:
            if error.sqlstate not in refusals and not (may_be_full and error.sqlstate == "CO004"):
                raise
            return None
        assert not refusals
        return answer

    def acquire(self):
        model, request, key = self.model, self.new_request(None), self.any_key()
        name, max_depth = request.resource, model.resources[request.resource].max_depth
        if max_depth < inf:
            self.recover()  # a refusal undoes its own turn, so let that turn have nothing to do
        first = model.key_holder(request, key)
        answer = self.submit(
            lambda: self.kernel.acquire(name, idempotency_key=key, options=request.options),
            self.refusals(request, not first, first),
            may_be_full=not first and model.depth(request) >= max_depth,
        )
        if answer and first:
            self.asked(first, answer)
        elif answer:
            self.add(request, answer.id, key)
            self.asked(request, answer)
            assert answer.status != "queued" or model.depth(request) <= max_depth

    def is_full(self, like, added):
        model, resource = self.model, self.model.resources[like.resource]
        has_idle_slots = resource.capacity < inf and resource.state != "paused"
        idle = max(resource.capacity - model.busy(resource.name), 0) if has_idle_slots else 0
        is_delayed = like.options.get("delay") or like.options.get("debounce")
        counts = added and (like.serial_key or not is_delayed)
        return counts and model.depth(like) + added - idle > resource.max_depth

    def enqueue(self):
        like = self.new_request(self.pick(*TASKS))
        (self.enqueue_unique if like.unique_key else self.enqueue_many)(like)

    def enqueue_many(self, like):
        model = self.model
        keys = [self.any_key(), *[None] * self.pick(0, 0, 1, 2, 4 * self.scene.scale)]
        firsts = [model.key_holder(like, key) for key in keys]
        added = firsts.count(None)
        refusals = self.refusals(like, added > 0, firsts[0])
        if self.is_full(like, added):
            refusals.add("CO004")
        arguments = (like.task, Jsonb([{}] * len(keys)), like.resource, keys, like.options)
        ids = self.submit(lambda: self.kernel.enqueue_many(*arguments), refusals)
        for id, key, first in zip(ids or [], keys, firsts, strict=False):
            if first:
                assert id == first.id
            else:
                self.add(Request(like.resource, like.task, like.options), id, key)
        self.enqueued(like)

    def enqueued(self, request):
        self.referee.owed.add(request.resource)
        if (request.serial_key or request.unique_key) and {"also", "budgets"} & self.gates:
            self.recover()  # or else a turn on another resource's behalf could be first to see it

    def enqueue_again(self):
        like = self.pick(*[r for r in self.requests if r.unique_key][-3:])
        if "also" in like.options:
            self.recover()  # see `advance`
        self.enqueue_unique(Request(like.resource, like.task, like.options))

    def enqueue_unique(self, request):
        model, job = self.model, stand_in(self.model, request)
        is_slow = job and not self.uncommitted and self.maybe(0.4)
        caller, key = (self.caller, None) if is_slow else (self.kernel, self.any_key())
        first = model.key_holder(request, key)
        refusals = self.refusals(request, not first, first)
        if not (first or job) and self.is_full(request, 1):
            refusals.add("CO004")
        request.args = {"n": self.scene.dice.randrange(10**6)}
        if is_slow and not refusals:
            caller.run("begin")
        named = {"idempotency_key": key, "options": request.options}
        id = self.submit(
            lambda: caller.enqueue(request.task, request.args, request.resource, **named), refusals
        )
        if id and first:
            assert id == first.id
        elif id and job:
            assert id == job.id
            request.id, request.follows = caller.value(LAST_ID), job.id
            model.schedule(request)
            model.keep_key(key, job)
            if is_slow:
                self.uncommitted = request
            else:
                model.merges.append(request)
        elif id:
            self.add(request, id, key)
        self.enqueued(request)

    def commit(self):
        request, self.uncommitted = self.uncommitted, None
        if "also" in request.options:
            self.recover()  # see `advance`
        self.caller.run(ending := self.pick("commit", "commit", "commit", "rollback"))
        if ending == "commit":
            self.model.merges.append(request)
            self.enqueued(request)

    def add(self, request, id, key):
        assert all(id > earlier.id for earlier in self.requests)
        request.id = id
        self.model.schedule(request)
        self.model.submit(request)
        self.model.keep_key(key, request)

    def ask(self):
        request = self.any_request()
        if self.maybe(0.3):
            self.referee.check_admission(self.kernel.inspect(request.id), request)
            waits = request in self.model.waiting
            position = self.model.position(request) if waits else None
            assert self.kernel.why(request.id).position == position
        else:
            self.asked(request, self.kernel.admission_status(request.id))

    def asked(self, request, answer):
        if request in self.model.waiting:
            self.model.keep_waiting(request)
            with self.calling(request):
                self.referee.follow(request.resource)
        self.referee.check_admission(answer, request)

    @contextlib.contextmanager
    def calling(self, request):
        """An owner that asks for a live ticket is there for that call, attached or not."""
        is_live = not request.is_overdue(self.model.now)
        back = self.model.gone & {request.options.get("owner")} if is_live else set()
        unaware = set(self.model.resources) if back else set()
        self.model.gone, self.model.visiting = self.model.gone - back, back
        self.referee.owed |= unaware
        yield
        self.model.gone, self.model.visiting = self.model.gone | back, set()
        self.referee.owed |= unaware

    def come_or_go(self):
        owner = self.pick(*self.listeners)
        print("comes back:" if owner in self.model.gone else "goes:", owner)
        if owner in self.model.gone:
            self.listeners[owner].attach(owner)
        else:
            self.listeners[owner].run("select pg_advisory_unlock_all()")
        self.model.gone ^= {owner}
        self.referee.owed |= self.model.resources.keys()

    def renew(self):
        request, token = self.any_token()
        answer = self.kernel.renew(request.id, token)
        if lease := self.model.lease_of(request, token):
            self.model.renew(lease)
            assert answer[:3] == ("renewed", at(lease.expires_at), lease.stop)
        else:
            assert answer[:3] == ("lease_lost", None, False)

    def was_released(self, token, request):
        return any(
            (ended.request, ended.token) == (request, token) and ended.cause != "lease_expired"
            for ended in self.model.history
        )

    def release(self, lease=None, state=None):
        request, token = (lease.request, lease.token) if lease else self.any_token()
        state, (used, usage) = (
            state or self.pick("completed", *STATES),
            self.scene.any_usage(request),
        )
        answer = self.kernel.release(request.id, token, state, usage=usage)
        if lease := self.model.lease_of(request, token):
            self.model.end(lease, state, used=used)
            self.referee.follow(*request.needs)
        assert answer.status == ("released" if self.was_released(token, request) else "lease_lost")

    def cancel(self):
        request = self.any_request()
        status = self.kernel.cancel(request.id).status
        if lease := self.model.lease_of(request):
            assert status == "running"
            lease.stop = True
        elif request in self.model.waiting:
            assert status == "cancelled"
            self.model.withdraw(request, "cancelled")
        else:
            assert status == "not_found"
            return
        self.referee.follow(request.resource)

    def retry(self):
        model, request = self.model, self.pick(*self.requests)
        if "also" in request.options:
            self.recover()  # see `advance`
        if model.is_live(request):
            assert self.kernel.retry(request.id).status == "not_ended"
        elif request.task is None or model.last_attempt(request).state == "completed":
            assert self.kernel.retry(request.id).status == "not_retryable"
        elif model.resources[request.resource].state == "draining":
            with refused("CO003"):
                self.kernel.retry(request.id)
        else:
            assert self.kernel.retry(request.id).status == "queued"
            model.retry(request)
            self.referee.follow(request.resource)

    def advance(self, count=None):
        count = count or self.pick(1, 1, 2, 3, 5, 10, 20)
        self.kernel.advance(count)
        idle = [w for w in self.model.workers.values() if w.expires_at > self.model.now]
        self.model.advance(count)
        # Where time alone lets a request run, an alarm must have brought somebody back.
        self.referee.owed |= {row.name for row in self.kernel.rows(ALARMED)}
        self.referee.owed |= {
            n for w in idle if w.expires_at <= self.model.now for n in w.resources
        }
        # Which other resources get a turn on behalf of `also` is the kernel's choice. With nothing
        # left to expire, the model need not know.
        if any("also" in request.options for request in self.model.live()):
            self.recover()
        else:
            self.referee.follow()

    def crash(self):
        """A worker takes what it can and stops renewing, twice over."""
        self.enqueue()
        worker = self.pick(*self.model.workers.values())
        for _ in range(2):
            self.exchange(worker, 5)
            self.advance(WORKER_TTL)
            self.recover()
        self.exchange(worker, 5)

    def recover(self):
        report = self.kernel.recover()
        expired = self.referee.follow(*self.model.resources)
        assert report.inconsistent == []
        ids = {lease.request.id for lease in expired}
        assert all(action.get("id") in ids for action in report.actions), report.actions
        assert "also" in self.gates or report.requests_reconciled == len(expired)

    def configure(self):
        resource = self.scene.any_resource()
        if self.maybe(0.25, "budgets"):
            self.recover()  # so that nothing is left to expire in a turn that may not happen
            self.scene.change_budget(resource.budget)
            # A resource gets a turn only if the budget held it back.
            self.referee.owed |= self.model.resources.keys()
            self.referee.follow()
        else:
            self.scene.change_limit(resource, self.model.now)
            self.referee.follow(resource.name)

    def join(self, name=None):
        self.joined += 1
        owner, host, tasks = f"w{self.joined}", self.pick(*HOSTS), self.pick(TASKS, TASKS, ("x",))
        names = {name or self.scene.any_resource().name}
        if self.maybe(0.8, "workers"):
            names.update(self.scene.some(self.model.resources))
        names = sorted(names)
        self.kernel.worker(owner, names, tasks, host=host, lease_ttl=seconds(WORKER_TTL))
        self.model.workers[owner] = Worker(owner, names, tasks, host, self.model.now + WORKER_TTL)

    def leave(self):
        worker = self.model.workers.pop(self.pick(*self.model.workers))
        self.kernel.unregister_worker(worker.owner)
        unfetched = [s for s in worker.grants if s in self.model.leases and not s.fetched]
        for lease in unfetched:
            self.model.end(lease, "interrupted", "shutdown", spend=False)
        self.referee.follow(*worker.resources, *(n for s in unfetched for n in s.request.needs))

    def any_report(self, worker, request):
        used, usage = self.scene.any_usage(request)
        if len(worker.resources) > 1 and {"also", "budgets"} & self.gates:
            used = usage = None  # another resource's turn could come before it is settled
        report = {"state": self.pick("completed", "completed", "failed", *STATES)}
        if report["state"] != "completed":
            report |= self.pick({}, {}, {"retry": False}, {"spend": False}, {"delay": 5})
        return report, used, usage

    def exchange(self, worker=None, want=None):
        model = self.model
        worker = worker or self.pick(*model.workers.values())
        want = want or self.pick(0, 1, 1, 2, 3, 5 * self.scene.scale)
        worker.allowance, worker.expires_at = worker.seen + want, model.now + WORKER_TTL
        awaited = passed_over(model, worker)
        finished, lost, turns = [], set(), set(worker.resources)
        for lease in worker.grants[worker.seen :]:
            if lease in model.leases and lease.stop and not lease.fetched:
                model.end(lease, "cancelled", spend=False)
                turns |= lease.request.needs.keys()
            elif lease in model.leases:
                model.renew(lease)
        for lease in worker.grants[: worker.seen]:
            if not self.maybe(0.6 if lease in model.leases else 0.1):
                continue
            report, used, usage = self.any_report(worker, lease.request)
            finished.append({"id": lease.request.id, "token": lease.token, "usage": usage} | report)
            if lease in model.leases:
                model.end(lease, used=used, **report)
                turns |= lease.request.needs.keys()
            elif not self.was_released(lease.token, lease.request):
                lost.add((lease.token, "lease_lost"))
        worker.alone = worker.alone and worker.grants[-1] in model.leases

        reply = self.kernel.exchange(worker.owner, Jsonb(finished), want, worker.seen)
        # One that keeps a place is told to call again within a second, since the job may leave.
        worker.may_keep_for = awaited if reply.wake_in is not None and reply.wake_in <= 1 else []
        self.referee.follow(*turns)
        delivered, sent = model.deliverable(worker)
        assert sorted((j["id"], j["token"], j["attempt"]) for j in reply.jobs) == sorted(
            (lease.request.id, lease.token, lease.request.attempt) for lease in delivered
        )
        assert {(answer["token"], answer["status"]) for answer in reply.refused} == lost
        assert reply.seen == sent
        for lease in delivered:
            lease.fetched = True
        if self.maybe(0.85):  # or else the reply is lost
            worker.seen = reply.seen

    def drain(self):
        """Let all that can run do so: a deadlock or a leaked slot would leave something waiting."""
        self.recover()
        while self.model.leases:
            self.release(self.pick(*self.model.leases), "completed")
        self.referee.check_views()
        holders = {r.id for r in self.model.waiting if r.serial_key and not r.in_line}
        assert {row.id for row in self.kernel.rows("table coordinator._serial_holder")} == holders
