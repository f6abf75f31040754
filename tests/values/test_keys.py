"""A key names one request. Reusing it for something else is a conflict, not a silent merge."""

import pytest

from coordinator import KeyConflict


def test_a_key_of_another_task_is_a_conflict_in_every_state(co):
    def conflicts():
        with pytest.raises(KeyConflict, match=r'"order-17" belongs to .* task "charge"'):
            co.enqueue("send_receipt", idempotency_key="order-17")
        with pytest.raises(KeyConflict):
            co.enqueue_many("send_receipt", [{}, {}], idempotency_keys=["free", "order-17"])
        with pytest.raises(KeyConflict, match="a ticket"):
            co.request("default", idempotency_key="order-17")
        assert co.enqueue("charge", {"usd": 6}, idempotency_key="order-17") == job

    co.task(name="charge")(lambda usd: conflicts())
    job = co.enqueue("charge", {"usd": 5}, idempotency_key="order-17")
    conflicts()
    co.work(until_empty=True)
    job.result()
    conflicts()
    assert co.queue() == []


def test_the_idempotency_key_header_names_one_body(service):
    http = service.client(service.token("client", "acme"))

    def post(**body):
        return http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "k"})

    first = post(task="a", args={"n": 1}).json()
    assert post(task="a", args={"n": 1}).json() == first
    for answer in (post(task="b", args={"n": 1}), post(task="a", args={"n": 2})):
        assert (answer.status_code, "key-conflict" in answer.text) == (409, True)
