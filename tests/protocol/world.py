"""A workspace and its callers. Every answer that they get is checked against its model."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, timedelta
from hashlib import sha256
from types import SimpleNamespace
from unittest import mock
from uuid import uuid4

import psycopg
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb

from coordinator.client.features.attempt_tokens import new_secret
from coordinator.runners import dto
from coordinator.runners import management_dto as management
from tests.support import pooling, wait_until

LINUX = ["linux"]
INSTANCES = "/provisioners/runner-instances"

# Written from the protocol, and not read from the routes, so that the two can disagree.
MODELS = {
    "GET /provisioners/me": dto.ProvisionerIdentityResponse,
    "POST /provisioners/demand/poll": dto.PollDemandResponse,
    f"POST {INSTANCES}/batch": dto.CreateRunnerInstancesResponse,
    "POST .*/provider-runner": dto.AttachResponse,
    f"POST {INSTANCES}/assignments": dto.AssignRunnerInstancesResponse,
    f"POST {INSTANCES}/report": dto.ReportRunnerInstancesResponse,
    f"POST {INSTANCES}/reconcile": dto.ReconcileRunnerInstancesResponse,
    f"POST {INSTANCES}/(survey|statuses)": None,  # only our own provisioner reads these
    "POST /runner-enrollment/exchange": dto.RunnerBootstrapExchangeResponse,
    "POST /runner-control/enrollment": dto.RunnerEnrollmentResponse,
    "POST /runner-control/heartbeat": dto.RunnerControlHeartbeatResponse,
    "GET /runner-control/assignment": dto.RunnerAssignmentPollResponse,
    "POST /runners/register": dto.RegisterRunnerResponse,
    "POST /runners/jobs/request": dto.ClaimedJobResponse,
    "POST /runners/jobs/.*/heartbeat": dto.HeartbeatResponse,
    "POST /runners/jobs/.*/defaults": dto.JobDefaultsResponse,
    "POST /runners/jobs/.*/output": dto.JobOutputResponse,
    "POST /runners/jobs/.*/result": dto.JobResultResponse,
    "GET /runners/jobs/.*": dto.RunnerJobResponse,
    "POST .*/rotate": management.RotateTokenResponse,
    "GET /workspaces": management.WorkspacesResponse,
    "POST /workspaces/job-counts": management.JobCountsResponse,
    "POST .*/provisioners/tokens": management.CreateProvisionerTokenResponse,
    "GET .*/provisioners/tokens": management.ListProvisionerTokensResponse,
    "POST .*/provisioners/tokens/.*/revoke": management.ProvisionerToken,
    "GET .*/provisioners/active": management.ListActiveProvisionersResponse,
    "POST .*-registration-tokens": management.CreateManualRegistrationTokenResponse,
    "GET .*-registration-tokens": management.ListManualRegistrationTokensResponse,
    "POST .*-registration-tokens/.*/revoke": management.ManualRegistrationToken,
    "GET .*/runners/active": management.ActiveRunnersResponse,
    "GET /admin/.*-tokens": management.ListAdministratorProvisionerTokensResponse,
    "POST /admin/.*-tokens": management.CreateAdministratorProvisionerTokenResponse,
    "POST /admin/.*/revoke": management.RevokeAdministratorProvisionerTokenResponse,
    "GET /admin/runners/instances": management.ListRunnerAdministratorInstancesResponse,
    ".* /admin/runners/settings": management.RunnerSettings,
    "POST /events/.*": management.EventReceipt,
    "GET /events": management.EventsResponse,
    "GET /job-executions/.*/lease": management.LeaseStateResponse,
    "GET /runner-sessions/.*/capabilities": management.CapabilitiesResponse,
    "GET /runner-jobs/.*/output": management.OutputResponse,
}


class Caller:
    def __init__(self, world, secret):
        self.world = world
        self.secret = secret

    def send(self, method, path, body=None, headers=None, **query):
        """The answer's body; or, for an error, its status and code as one string."""
        headers = dict(headers or {})
        if self.secret:
            headers["Authorization"] = f"Bearer {self.secret}"
        response = self.world.http.request(method, path, json=body, headers=headers, params=query)
        self.response = response
        if response.status_code == 204:
            assert not response.content
            return None
        answer = response.json()
        if response.is_error:
            assert answer.keys() <= {"code", "message", "details"}
            return f"{response.status_code} {answer['code']}"
        [model] = [m for route, m in MODELS.items() if re.fullmatch(route, f"{method} {path}")]
        assert not model or model.model_validate(answer).model_dump(exclude_unset=True) == answer
        return answer

    def get(self, path, **query):
        return self.send("GET", path, **query)

    def post(self, path, body=None, key=None, **query):
        return self.send("POST", path, body, {"Idempotency-Key": key} if key else {}, **query)


def template(labels=LINUX, slots=10, key="t"):
    return {
        "template_key": key,
        "labels": labels,
        "available_slots": slots,
        "starting": 0,
        "running": 0,
    }


class Provisioner(Caller):
    def __init__(self, world, secret):
        super().__init__(world, secret)
        self.id = self.get("/provisioners/me")["id"]

    def poll(self, *templates, slots=10, budget=10, wait=0, **more):
        body = {"templates": templates or [template(slots=slots)], "max_reservations": budget}
        return self.post("/provisioners/demand/poll", body | {"wait_seconds": wait} | more)

    def reserve(self, jobs=1, **more):
        """Queue jobs, and return the id of the reservation for them."""
        self.world.enqueue(jobs)
        [reservation] = self.poll(**more)["reservations"]
        return reservation["reservation_id"]

    def batch(self, *reservations):
        items = [{"reservation_id": each} if each else {} for each in reservations]
        return self.post(f"{INSTANCES}/batch", {"runner_instances": items})

    def start(self, reservation=None, attach=True):
        [made] = self.batch(reservation)["runner_instances"]
        machine = Machine(self, made["runner_instance_id"], made["bootstrap_token"])
        if attach:
            assert self.attach(machine.id, machine.name) == {"attached": True}
        return machine

    def boot(self, reservation=None, timeout=300, labels=LINUX, key="t"):
        """Start a machine as our own provisioner does."""
        machine = Machine(self, None, None)
        boot = {"provider_runner_id": machine.name, "labels": labels, "timeout_seconds": timeout}
        item = {"template_key": key, "boot": boot}
        item |= {"reservation_id": reservation} if reservation else {}
        [made] = self.post(f"{INSTANCES}/batch", {"runner_instances": [item]})["runner_instances"]
        machine.id, machine.bootstrap_token = made["runner_instance_id"], made["bootstrap_token"]
        return machine

    def survey(self, **given):
        body = {"machines": [], "ended": [], "unwanted": [], "leaving": False} | given
        answer = self.post(f"{INSTANCES}/survey", body)
        return answer if isinstance(answer, str) else {m["name"]: m for m in answer["machines"]}

    def status(self, machine, **given):
        return self.survey(machines=[machine.name], **given)[machine.name]

    def attach(self, id, name):
        return self.post(f"{INSTANCES}/{id}/provider-runner", {"provider_runner_id": name})

    def assign(self, reservation, *machines):
        body = {"reservation_id": reservation, "runner_instance_ids": [m.id for m in machines]}
        return self.post(f"{INSTANCES}/assignments", body)

    def event(self, name, state, seconds=0, labels=LINUX, **more):
        at = self.world.time(seconds)
        return {
            "provider_runner_id": name,
            "state": state,
            "labels": labels,
            "reported_at": at,
        } | more

    def report(self, *event, **more):
        """Report one event, and return how many units that released."""
        answer = self.post(f"{INSTANCES}/report", {"events": [self.event(*event, **more)]})
        assert answer["accepted"] == 1
        return answer["reservations_released"]

    def reconcile(self, *names, headers=None):
        headers = {dto.INTENT_HEADER: "1"} if headers is None else headers
        body = {"observed_provider_runner_ids": names}
        return self.send("POST", f"{INSTANCES}/reconcile", body, headers)

    def terminations(self):
        return self.poll(budget=0)["terminate_provider_runner_ids"]


class Machine:
    numbers = itertools.count(100_000)

    def __init__(self, provisioner, id, bootstrap_token):
        self.world = provisioner.world
        self.id = id
        self.name = f"machine-{next(self.numbers)}"
        self.bootstrap_token = bootstrap_token
        self.control = None

    def exchange(self, key=None, **query):
        body = {"bootstrap_token": self.bootstrap_token}
        answer = Caller(self.world, None).post("/runner-enrollment/exchange", body, key, **query)
        if isinstance(answer, dict):
            self.control = Caller(self.world, answer["control_session_token"])
        return answer

    def enroll(self, labels=LINUX):
        """The activation token, or None, or an error."""
        if not self.control:
            self.exchange()
        body = {"labels": labels, "provider_kind": "test", "protocol_version": "1"}
        answer = self.control.post("/runner-control/enrollment", body)
        return answer if isinstance(answer, str) else answer["activation_token"]

    def heartbeat(self):
        return self.control.post("/runner-control/heartbeat")

    def activation(self, wait=1):
        answer = self.control.get("/runner-control/assignment", wait_seconds=wait)
        return answer if isinstance(answer, str) else answer["activation_token"]

    def register(self, labels=LINUX):
        return self.world.register(self.enroll(labels), labels)

    @property
    def row(self):
        return self.world.row("select * from _instance where id = %s", self.id)


class Session(Caller):
    def claim(self, key=None, **query):
        answer = self.post("/runners/jobs/request", key=key, **query)
        return Lease(self.world, answer) if isinstance(answer, dict) else answer


class Lease(Caller):
    def __init__(self, world, claimed):
        super().__init__(world, claimed["lease_token"])
        self.claimed = claimed
        self.execution = claimed["job_execution_id"]
        self.path = f"/runners/jobs/{claimed['job_id']}"

    def heartbeat(self, body=None):
        """Whether to cancel, or an error."""
        answer = self.post(f"{self.path}/heartbeat", body)
        if isinstance(answer, str):
            return answer
        self.secret = answer["lease_token"]
        return answer["cancel"]

    @property
    def job(self):
        return self.get(self.path)

    def finish(self, state="completed", **more):
        return self.post(f"{self.path}/result", {"state": state} | more)


class World(ExitStack):
    numbers = itertools.count()

    def __init__(self, service, sql, clock):
        super().__init__()
        self.service, self.sql, self.clock = service, sql, clock
        self.http = service.client()
        self.callback(self.http.close)
        self.start = self.enter_context(ThreadPoolExecutor(8)).submit
        self.name = f"workspace-{next(self.numbers)}"
        self.id = str(self.row("select * from set_workspace(%s)", self.name).id)
        self.operator = self.caller("operator", self.name)

    def neighbour(self):
        return self.enter_context(World(self.service, self.sql, self.clock))

    def rows(self, query, *arguments):
        return self.sql.execute(query, arguments).fetchall()

    def row(self, query, *arguments):
        [row] = self.rows(query, *arguments)
        return row

    def value(self, query, *arguments):
        return self.row(query, *arguments)[0]

    def time(self, seconds=0):
        moment = (self.clock.now + timedelta(seconds=seconds)).astimezone(UTC)
        return moment.isoformat().replace("+00:00", "Z")

    def caller(self, kind, workspace=None, **settings):
        return Caller(self, self.service.token(kind, workspace, **settings))

    def provisioner(self):
        return Provisioner(self, self.service.token("provisioner", self.name))

    def installation(self, *served):
        self.configure(installation_workspaces=[each.name for each in served])
        return Provisioner(self, self.service.token("provisioner"))

    def configure(self, **settings):
        self.callback(self.rows, "select configure_runners('{}', '{}')")
        answer = self.caller("operator").send("PATCH", "/admin/runners/settings", settings)
        assert answer.keys() >= settings.keys()

    def register(self, secret, labels=LINUX, key=None, **more):
        answer = Caller(self, secret).post("/runners/register", {"labels": labels} | more, key)
        if isinstance(answer, str):
            return answer
        session = Session(self, answer["session_token"])
        session.id, session.answer = answer["session_id"], answer
        return session

    def manual(self, labels=LINUX):
        return self.register(self.service.token("runner", self.name), labels)

    def token_of_each_kind(self):
        """Pairs of kind and secret. Those of the installation are there too."""
        provisioner = self.provisioner()
        booted, assigned = provisioner.start(), provisioner.start(provisioner.reserve())
        booted.exchange()
        self.enqueue(3)
        self.lease, other = self.manual().claim(), self.manual().claim().job
        attempt = new_secret()
        self.rows(
            "select issue_attempt_token(%s, %s, %s)",
            other["id"],
            other["token"],
            sha256(attempt.encode()).digest(),
        )
        return [
            *((kind, self.service.token(kind)) for kind in ("operator", "provisioner")),
            *(
                (kind, self.service.token(kind, self.name))
                for kind in ("operator", "client", "runner")
            ),
            ("provisioner", provisioner.secret),
            ("bootstrap", provisioner.start().bootstrap_token),
            ("control", booted.control.secret),
            ("presence", provisioner.start().exchange(presence=True)["presence_token"]),
            ("activation", assigned.enroll()),
            ("session", self.manual().secret),
            ("lease", self.lease.secret),
            ("attempt", attempt),
        ]

    def without_waiting(self):
        """Has every long poll answer at once, as it does when the server is stopping."""
        return mock.patch.object(self.service.backend.long_polls, "closed", True)

    def resource(self, **settings):
        """Register a resource of this test's own, and return its name."""
        name = f"resource-{next(self.numbers)}"
        named = "".join(f", {setting} => %s" for setting in settings)
        self.rows(f"select register_resource(%s{named})", name, *settings.values())
        return name

    def enqueue(self, count=1, labels=LINUX, resource="default", **options):
        options = Jsonb({"labels": labels, "tenant": self.name} | options)
        query = "select enqueue_many('build', %s, %s, options => %s)"
        return self.value(query, Jsonb([{"n": n} for n in range(count)]), resource, options)

    def ids(self, **given):
        names = ("workflowRunId", "workflowRunAttemptId", "jobId", "jobExecutionId")
        return {name: str(uuid4()) for name in names} | given

    def queued_event(self, ids, seconds=0, **more):
        return ids | {
            "workspaceId": self.id,
            "projectId": str(uuid4()),
            "requiredLabels": LINUX,
            "queuedAt": self.time(seconds),
            **more,
        }

    def queued(self, ids=None, **more):
        """Send a "job queued" event, and return its ids."""
        ids = ids or self.ids()
        self.receipt = self.operator.post("/events/job-queued", self.queued_event(ids, **more))
        return ids

    def ended(self, ids, status="cancelled"):
        event = ids | {"status": status, "statusReason": None}
        return self.operator.post("/events/job-ended", event)

    def events(self):
        """The last word of each event's type."""
        return [e["type"].rpartition(".")[2] for e in self.operator.get("/events")["events"]]

    def demand(self, labels=LINUX):
        rows = self.rows(
            "select * from demand where workspace = %s and labels = %s", self.name, labels
        )
        return rows[0] if rows else SimpleNamespace(queued=0, admissible=0, reserved=0, running=0)

    def units(self, reservation):
        return self.value("select units from runner_reservations where id = %s", reservation)

    def history(self):
        query = "select state, cause from history where tenant = %s order by id, attempt"
        return [tuple(row) for row in self.rows(query, self.name)]

    def sweep(self, after=0, sql=None):
        """Let time pass, and do all the housekeeping."""
        self.clock.advance(after)
        self.sql.execute("update _housekeeping set next_at = '-infinity'")
        query = "select (maintain()).wake_in < 1 from advance_runner_jobs()"
        while (sql or self.sql).execute(query).fetchone()[0]:
            pass  # it left work for another round

    @contextmanager
    def transaction(self):
        """A connection whose calls hold their locks until the block ends."""
        options = {"row_factory": namedtuple_row, "options": "-c search_path=coordinator"}
        with psycopg.connect(pooling.direct(self.service.dsn), **options) as conn:
            yield conn

    def blocked(self, action, *arguments, **more):
        """Start an action, and return its future once the database shows it waiting for a lock."""
        query = """
            select count(*) from pg_stat_activity
            where datname = current_database() and wait_event_type = 'Lock'
        """
        before = self.value(query)
        future = self.start(action, *arguments, **more)
        wait_until(lambda: future.done() or self.value(query) > before, interval=0.002)
        assert not future.done(), future.result()
        return future

    def asleep(self):
        """How many long polls have looked, and now wait."""
        topics = list(self.service.backend.long_polls._waiters.values())
        return sum(bool(waiter._woken._waiters) for each in topics for waiter in list(each))

    def waiting(self, action, *arguments, **more):
        """Start a long poll, and return its future once it sleeps."""
        before = self.asleep()
        future = self.start(action, *arguments, **more)
        wait_until(lambda: future.done() or self.asleep() > before, interval=0.002)
        assert not future.done(), future.result()
        return future

    def together(self, *actions):
        return [future.result() for future in [self.start(action) for action in actions]]
