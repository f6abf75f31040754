"""Arguments arrive as they were given, or the enqueue is refused with the field's name."""

import functools
import itertools
import operator
from collections import OrderedDict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from pydantic import Field, SecretBytes, SecretStr

from coordinator import Coordinator, InvalidArgument, current_job
from tests.values.samples import (
    Aliased,
    Bird,
    Cat,
    Colour,
    Dog,
    Doubled,
    Fish,
    Kitten,
    Login,
    Loose,
    Masked,
    Meeting,
    Patch,
    Point,
    Price,
    Session,
    exactly,
)

BERLIN = ZoneInfo("Europe/Berlin")
SECOND_HALF_PAST_TWO = datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN)
names = (f"task-{n}" for n in itertools.count())


def task_taking(co, annotation, received):
    def take(value):
        received[current_job().id] = value

    take.__annotations__["value"] = annotation
    return co.task(name=next(names))(take)


def assert_arrived(sent, received):
    assert received.keys() == sent.keys()
    for id, value in sent.items():
        assert exactly(received[id]) == exactly(value)


def with_tag(patch):
    patch.tags.append("added in place")
    return patch


def logged_in():
    session = Session()
    session._user = "ann"
    return session


KEPT = [
    (Aliased, Aliased(dryRun=True, force=True, silent=True)),
    (Patch, Patch(title=None)),
    (list[Patch], [Patch(), with_tag(Patch()), Patch(id=uuid4())]),
    (dict[int, Patch], {2: Patch(), 1: Patch(title="t")}),
    (Loose, Loose(zebra=1, a=2)),
    (Masked, Masked(card="1234 5678", note="n")),
    (Cat | Dog, Cat(name="tom")),
    (Fish | Bird, Bird()),
    (Cat | Kitten, Kitten(name="tom", weeks=4)),
    (dict[str, int], {"quantity": 1, "price": 2, "id": 3}),
    (Any, {"zz": [1e22, -0.0, 1.5e300, 10**30, 1e-320], "a": {"coordinator:json": "[1]"}}),
    (Any, {"coordinator:json": "not JSON"}),
    (int | float, 1e22),
    (datetime, SECOND_HALF_PAST_TWO),
    (tuple[Meeting, Point], (Meeting(SECOND_HALF_PAST_TWO), Point(1.0, SECOND_HALF_PAST_TWO))),
    (frozenset[tuple[int, str]], frozenset({(1, "a"), (2, "b")})),
    (Decimal, Decimal("0.10")),
]


def test_values_arrive_as_they_were_given(co):
    received = {}
    sent = {task_taking(co, kind, received).enqueue(value).id: value for kind, value in KEPT}
    co.work(until_empty=True)
    assert_arrived(sent, received)


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (SecretStr, SecretStr("key"), "value: .*in the clear"),
        (SecretStr, SecretStr(""), "value: .*in the clear"),
        (SecretBytes, b"key", "value: .*in the clear"),
        (Any, {"a": [SecretStr("key")]}, r"value\.a\.0: .*in the clear"),
        (Login, Login(password="key"), r"value\.password: .*in the clear"),
        (Cat | Dog, Dog(name="rex"), "value: a Dog would arrive as a Cat"),
        (list[Cat], [Kitten(name="tom")], r"value\.0: a Kitten would arrive as a Cat"),
        (Price, Price(cents=1), r"value\.cents: .*validator"),
        (Session, logged_in(), r"value\._user: a private attribute"),
        (Aliased, {"dry_run": True}, r"value\.dry_run: the model would ignore it"),
        (float, 2**53 + 1, "value: it has too many digits"),
        (str | date, date(2030, 1, 2), "value: a date would arrive as a str"),
        (Any, (1, 2), "value: a tuple would arrive as a list"),
        (Any, OrderedDict(a=1), "value: a OrderedDict would arrive as a dict"),
        (dict, {1: "a"}, r"value\.1: a int would arrive as a str"),
        (dict, {"when": datetime(2030, 1, 2, tzinfo=UTC)}, r"value\.when: a datetime would"),
        (list[float], [1.0, float("inf")], r"value\.1: Out of range"),
        (Any, {"a": [float("nan")]}, r"value\.a\.0: "),
        (bytes, b"\xff", "value: .*utf-8"),
    ],
)
def test_a_value_that_would_change_is_refused_by_name(annotation, value, message):
    with pytest.raises(InvalidArgument, match=message) as refusal:
        task_taking(Coordinator("host=/nowhere"), annotation, {}).enqueue(value)
    assert "key" not in str(refusal.value)


def test_a_validator_takes_effect_once_and_aliases_reach_their_parameter(co):
    @co.task
    def take(n: Doubled, price: Price, dry_run: bool = Field(False, validation_alias="dryRun")):
        return [n, price.cents, dry_run]

    jobs = [
        take.enqueue(1, {"cents": 5}, dry_run=True),
        take.enqueue(1, {"cents": 5}, dryRun=True),
        co.enqueue("take", {"n": 1, "price": {"cents": 5}, "dryRun": True}),
    ]
    co.work(until_empty=True)
    assert co.jobs(jobs).results() == [[2, 10, True]] * 3


def test_what_a_factory_made_is_the_same_in_every_attempt(co):
    seen = []

    @co.task(backoff=0, max_attempts=2)
    def take(id: Annotated[UUID, Field(default_factory=uuid4)], patch: Patch):
        seen.append((id, patch.id, patch.model_fields_set))
        raise RuntimeError

    take.enqueue(patch={})
    co.work(until_empty=True)
    assert seen[0] == seen[1]
    assert seen[0][2] == set()


def test_annotations_as_text_on_a_partial_and_on_a_callable_object(co):
    def weekday(day: "date", shift: int):
        return day.weekday() + shift

    class Calendar:
        def __call__(self, day: "date"):
            return day.weekday()

    handlers = {"partial": functools.partial(weekday, shift=10), "object": Calendar()}
    jobs = [co.task(name=name)(each).enqueue(date(2030, 1, 2)) for name, each in handlers.items()]
    co.work(until_empty=True)
    assert co.jobs(jobs).results() == [12, 2]


def test_a_list_with_one_bad_item_enqueues_nothing(co):
    take = task_taking(co, Any, {})
    with pytest.raises(InvalidArgument, match="value: a set"):
        take.enqueue_many([{"value": 1}] * 10_001 + [{"value": {1}}])
    assert co.resource("default").queued == 0


# An annotation, a strategy for its values, and whether its JSON can only be read one way.
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=4) | st.sampled_from(
    ["1", "2030-01-02", "red", 'a", "b', "1e+22", "\\"]
)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
YEARS = {"min_value": datetime(1990, 1, 1), "max_value": datetime(2100, 1, 1)}  # noqa: DTZ001
TIMES = st.datetimes(**YEARS, timezones=st.sampled_from([None, UTC, BERLIN]), allow_imaginary=False)
KEYS = [(str, TEXT), (int, st.integers()), (UUID, st.uuids()), (date, st.dates())]
LEAVES = [
    *KEYS,
    (float, FLOATS),
    (bool, st.booleans()),
    (type(None), st.none()),
    (bytes, TEXT.map(str.encode)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (datetime, TIMES),
    (timedelta, st.timedeltas(timedelta(days=-9999), timedelta(days=9999))),
    (Path, TEXT.map(Path)),
    (Colour, st.sampled_from(Colour)),
    (Cat, st.builds(Cat, name=TEXT)),
    (Dog, st.builds(Dog, name=TEXT)),
    (Patch, st.builds(Patch) | st.builds(Patch, title=st.none() | TEXT).map(with_tag)),
    (Aliased, st.builds(Aliased, dryRun=st.booleans(), force=st.booleans())),
    (Masked, st.builds(Masked, card=TEXT, note=TEXT)),
    (Meeting, st.builds(Meeting, TIMES, FLOATS)),
    (Point, st.builds(Point, FLOATS, TIMES)),
]


def containers(inner):
    def few(strategy):
        return st.lists(strategy, max_size=3)

    def mapping(key, item):
        return dict[key[0], item[0]], few(st.tuples(key[1], item[1])).map(dict), item[2]

    def union(members):
        kind = functools.reduce(operator.or_, (Annotated[m[0], ""] for m in members))
        return kind, st.one_of([m[1] for m in members]), False

    def pair(a, b):
        return tuple[a[0], b[0]], st.tuples(a[1], b[1]), a[2] and b[2]

    return st.one_of(
        inner.map(lambda item: (list[item[0]], few(item[1]), item[2])),
        inner.map(lambda item: (Any, item[1], False)),
        st.sampled_from(KEYS).map(lambda key: (set[key[0]], few(key[1]).map(set), True)),
        st.builds(mapping, st.sampled_from(KEYS), inner),
        st.builds(pair, inner, inner),
        st.lists(inner, min_size=2, max_size=3).map(union),
    )


ANNOTATIONS = st.recursive(
    st.sampled_from([(*leaf, True) for leaf in LEAVES]), containers, max_leaves=4
)


def test_any_value_of_any_annotation_arrives_or_is_refused(co):
    sent, received, refused = {}, {}, []

    @seed(13)
    @settings(
        max_examples=250,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(ANNOTATIONS, st.data())
    def enqueue(described, data):
        annotation, values, unambiguous = described
        value = data.draw(values)
        try:
            sent[task_taking(co, annotation, received).enqueue(value).id] = value
        except InvalidArgument as error:
            refused.append((unambiguous, str(error)))

    enqueue()
    co.work(until_empty=True)
    assert_arrived(sent, received)
    assert [error for unambiguous, error in refused if unambiguous or "': value" not in error] == []
    assert len(sent) > 150
    assert refused
