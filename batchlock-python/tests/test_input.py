"""Bad input gets an error that names its cause."""

import contextlib
import decimal
import enum
import fractions
import itertools
import math
import pickle
import random
from datetime import timedelta

import pytest

import batchlock
from batchlock import InvalidInput, Locker, Permit, _input
from support import aenter, enter


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (7, {}, r"keys must be a str or an iterable of them, but is 7 \(int\)"),
        (None, {}, "keys must be"),
        (b"ab", {}, "keys must be"),
        (["a", 7], {}, "each key in keys must be a str"),
        ([["a"]], {}, "each key in keys must be a str"),
        ("\ud800", {}, "valid Unicode"),
        ("", {}, "a key is empty"),
        ("a" * 5000, {}, "4 KiB"),
        (map(str, itertools.count()), {}, "more than 10000 keys"),
        (itertools.repeat("a"), {}, "more than 10000 keys"),
        ("a", {"shared": [""]}, "a key is empty"),
        ("a", {"wait": -1}, "wait must be zero or more"),
        ("a", {"wait": timedelta(seconds=-1)}, "wait must be zero or more"),
        ("a", {"wait": math.nan}, "wait must be zero or more"),
        ("a", {"wait": "5s"}, "wait must be a number of seconds or a timedelta"),
        ("a", {"wait": False}, "wait must be a number"),
        ("a", {"lease": None}, "lease must be a number"),
        ("a", {"lease": 0.01}, "at least 100 ms"),
        ("a", {"lease": 10**5000}, "at most 10 years"),
        ("a", {"timeout": 5}, "no option 'timeout' here; there are wait, lease"),
        ("a", {"on_lost": "ignore"}, "'cancel' or 'finish'"),
        ("a", {"resume": None}, "resume must be a str"),
        ("a", {"resume": "nonsense"}, "ticket"),
        ("a", {"permits": "gpu"}, "permits must be a Permit"),
        ("a", {"permits": [("gpu", 5)]}, "must be a Permit"),
        ("a", {"permits": Permit("gpu", -1)}, "limit must be from 0"),
        ("a", {"permits": Permit("gpu", 5, 2.5)}, "weight must be an int"),
        ("a", {"permits": Permit("gpu", 5, 6)}, "over its limit"),
        ("a", {"permits": Permit("gpu", 5, per=-1)}, "per must be zero or more"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_nothing_locked(keys, options, message):
    locker = Locker("memory://")
    with pytest.raises(InvalidInput, match=message):
        enter(locker.lock(keys, **options))
    assert locker.holders("a") == []


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        (None, {}, "a URL must be a str"),
        (b"redis://:hunter2@127.0.0.1", {}, "a URL must be a str"),
        ("http://:hunter2@127.0.0.1", {}, "URL"),
        ([], {}, "from 3 to 32"),
        (["redis://127.0.0.1:1"] * 3, {}, "same server"),
        ("memory://", {"lease": 0}, "at least 100 ms"),
        ("memory://", {"max_keys": 0}, "at least 1"),
        ("memory://", {"allow_eviction": "no"}, "True or False"),
        ("memory://", {"credentials": "app:hunter2"}, "a pair"),
        ("memory://", {"credentials": ("app", b"hunter2")}, "a str"),
        ("memory://", {"tls_roots": "/etc/ca.pem"}, "not its path"),
    ],
)
def test_a_bad_setting_is_refused_at_once_and_shows_no_password(url, options, message):
    error = pytest.raises(InvalidInput, Locker, url, **options)
    assert error.match(message) and "hunter2" not in str(error.value)


def test_input_as_people_write_it_is_taken():
    class Key(str, enum.Enum):
        REPORT = "report"

    locker = Locker([" memory://\n"], lease=fractions.Fraction(1, 2), wait=math.inf, max_hold=None)
    assert enter(locker.lock(Key.REPORT, shared={"a": 1}.keys(), wait=1e300)) == ["a", "report"]


def test_a_coroutine_that_asyncio_does_not_run_is_refused():
    pytest.raises(InvalidInput, aenter(Locker("memory://").lock("a")).send, None).match("asyncio")


def test_a_locker_is_not_pickled():
    pytest.raises(InvalidInput, pickle.dumps, Locker("memory://")).match("make one in each")


@pytest.mark.parametrize(
    ("declared", "checked"),
    [
        (_input.Options, _input.OPTIONS),
        (_input.LockOptions, _input.LOCK_OPTIONS),
        (_input.LockerOptions, _input.LOCKER_OPTIONS),
    ],
)
def test_the_types_declare_each_option(declared, checked):
    assert declared.__annotations__.keys() == checked.keys()


ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**32, 2**64, 10**5000, 1e-12, 0.5, 1e9, 1.8e19, 1e300, math.inf),
    *(math.nan, timedelta.max, timedelta.min, decimal.Decimal(1), 1j, object(), b"\xff"),
    *("", "a", "\0", "\udc80", "é" * 3000, "finish", "-----BEGIN", [], ["a", "b"], ("a", "b"), {}),
]


def test_odd_values_anywhere_raise_only_the_packages_errors(seed, capfd):
    dice = random.Random(seed)

    def odd():
        return dice.choice(ODD_VALUES)

    def some(names):
        return {name: odd() for name in dice.sample(sorted(names), dice.randint(1, 2))}

    def detach(locker):
        with locker.lock("a") as held:
            held.fence(odd())
            held.detach(odd())

    calls = [
        lambda _: enter(Locker("memory://", **some(_input.LOCKER_OPTIONS)).lock("a")),
        lambda _: Locker("rediss://127.0.0.1:1", **some(_input.LOCKER_OPTIONS)),
        lambda locker: enter(locker.lock("a", **some([*_input.LOCK_OPTIONS, "shared"]))),
        lambda locker: enter(locker.lock(permits=Permit("a", 9, **some(["weight", "per"])))),
        lambda locker: enter(locker.lock(odd(), permits=Permit(odd(), odd()))),
        lambda locker: enter(locker.lock_any(odd(), odd())),
        lambda locker: locker.try_set("a", odd(), odd()),
        lambda locker: (
            locker.holders(odd()),
            locker.force_release(odd()),
            locker.enclosing(odd()),
        ),
        detach,
    ]
    for _ in range(3000):
        with contextlib.suppress(InvalidInput, batchlock.Lost, batchlock.Unavailable):
            dice.choice(calls)(Locker("memory://"))
    assert "panicked" not in capfd.readouterr().err
