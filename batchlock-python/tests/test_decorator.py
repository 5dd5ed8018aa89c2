"""`locked`, and its templates."""

import asyncio
import contextlib
import decimal
import enum
import functools
import inspect
import sys
import uuid
from dataclasses import dataclass

import pytest

from batchlock import InvalidInput, Locker, Permit


@dataclass
class Line:
    sku: int


@dataclass
class Order:
    id: int
    lines: list


@pytest.mark.parametrize(
    ("template", "value", "keys"),
    [
        ("n:{x}:{x:04}:{x:x}", 26, ["n:26:0026:1a"]),
        ("{{{x}}}:{default}", "{y}", ["{{y}}:d"]),
        ("u:{x}", uuid.UUID(int=1), ["u:00000000-0000-0000-0000-000000000001"]),
        ("n:{x[..]:.0f}", [1, 1.0, True, decimal.Decimal("1.0")], ["n:1"]),
        ("order:{x.id}", Order(7, []), ["order:7"]),
        ("{x.items}:{x.pair.1}", {"items": 3, "pair": (4, 5)}, ["3:5"]),
        ("{x.id}:{x.lines[..].sku}", Order(7, [Line(1), Line(2)]), ["7:1", "7:2"]),
        ("{x[..].0}:{x[..].1:02}", [(1, 2), (3, 4)], ["1:02", "3:04"]),
        ("sku:{x[..]}", range(2), ["sku:0", "sku:1"]),
        ("sku:{x[..]}", "tea", ["sku:tea"]),
        ("coupon:{x[..]}", 5, ["coupon:5"]),
        ("coupon:{x[..]}", None, []),
    ],
)
def test_a_template_is_filled_in_from_the_arguments(server, locker, template, value, keys):
    @locker.locked(template)
    def body(x, default="d"):
        return server.locked()

    assert body(value) == body(x=value) == keys
    assert server.locked() == []


async def test_an_async_method_gets_every_mode_and_keeps_its_signature(locker):
    class Shop:
        tenant = "acme"

        @locker.locked(
            ["sku:{skus[..]}"],
            "till",
            shared="tenant:{self.tenant}",
            permits=[Permit("partner:{self.tenant}", limit=5, weight=2)],
            label="sale of {skus.0}",
        )
        async def sell(self, *skus: int) -> list:
            """Sells."""
            return await locker.aholders(locker.enclosing("till").keys)

    assert [(it.key, it.mode, it.weight, it.label) for it in await Shop().sell(1)] == [
        ("partner:acme", "permit", 2, "sale of 1"),
        ("sku:1", "exclusive", 1, "sale of 1"),
        ("tenant:acme", "shared", 1, "sale of 1"),
        ("till", "exclusive", 1, "sale of 1"),
    ]
    assert inspect.iscoroutinefunction(Shop.sell) and Shop.sell.__doc__ == "Sells."
    assert str(inspect.signature(Shop.sell)) == "(self, *skus: int) -> list"


def test_a_function_can_call_itself_and_is_its_own_label(locker):
    @locker.locked("a", wait=0)
    def descend(depth):
        return descend(depth - 1) if depth else locker.holders("a")[0].label

    assert descend(100) == f"{__name__}.{descend.__qualname__}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keys": ["user:{idd}"]}, "names 'idd', which is no parameter; the function has id, ids"),
        ({"shared": "{idd}"}, "no parameter"),
        ({"permits": Permit("{idd}", 1)}, "no parameter"),
        ({"keys": ["a"], "label": "{idd}"}, "no parameter"),
        ({"keys": ["{}"]}, "must name a parameter"),
        ({"keys": ["{0}"]}, "must name a parameter"),
        ({"keys": ["{id[0]}"]}, "must name a parameter"),
        ({"keys": ["{id.lower()}"]}, "must name a parameter"),
        ({"keys": ["{ids[..].a[..]}"]}, "one list"),
        ({"keys": ["{ids[..]}:{id[..]}"]}, "two lists"),
        ({"keys": ["{id!r}"]}, "conversion"),
        ({"keys": ["{id"]}, "malformed"),
        ({"permits": Permit("{ids[..]}", 1)}, "one text"),
        ({"keys": ["a"], "label": "{ids[..]}"}, "one text"),
        ({"keys": [""]}, "empty"),
        ({"keys": [[]]}, "no keys"),
        ({"keys": [7]}, "must be a str"),
        ({"keys": [print]}, "needs templates"),
        ({"keys": ["a"], "wait": -1}, "zero or more"),
    ],
)
def test_a_mistake_is_refused_when_the_function_is_decorated(arguments, message):
    options = {name: value for name, value in arguments.items() if name != "keys"}
    with pytest.raises(InvalidInput, match=message):
        Locker("memory://").locked(*arguments.get("keys", []), **options)(lambda id, ids: None)


@pytest.mark.parametrize(
    ("template", "value", "message"),
    [
        ("{x}", [1, 2], r"write \{x\[..\]\}"),
        ("{x}", None, "NoneType"),
        ("{x}", b"7", "bytes"),
        ("{x}", 7.0, "equal values could lock different keys"),
        ("{x[..]}", [True], r"give a format such as \{x\[..\]:.0f\}"),
        ("{x}", decimal.Decimal("7.0"), "pass an int"),
        ("{x}", Line(7), "name one of its fields"),
        ("{x.id}", Line(7), "finds no 'id' in a Line"),
        ("{x[..]}", iter([1]), "use up an iterator"),
        ("{x:04d}", "a", "cannot format"),
        ("{x[..]}", range(10**12), "more than 10000 keys"),
    ],
)
def test_a_value_that_would_lock_the_wrong_key_is_refused(template, value, message):
    with pytest.raises(InvalidInput, match=message):
        Locker("memory://").locked(template)(lambda x: pytest.fail("the body ran"))(value)


def test_an_enum_that_equals_its_value_locks_no_other_key():
    class Tier(str, enum.Enum):
        GOLD = "gold"

    locker = Locker("memory://")
    assert locker.locked("{x.value}")(lambda x: locker.enclosing("gold"))(Tier.GOLD)
    body = locker.locked("{x}")(lambda x: locker.enclosing("gold"))
    if sys.version_info >= (3, 11):
        pytest.raises(InvalidInput, body, Tier.GOLD).match(r"write \{x.value\}")
    else:
        assert body(Tier.GOLD)


def test_a_function_whose_body_would_run_after_the_release_is_refused():
    def generator():
        yield

    async def async_generator():
        yield

    locked = Locker("memory://").locked("a")
    for function in generator, async_generator, contextlib.contextmanager(generator):
        pytest.raises(InvalidInput, locked, function).match("generator")
    pytest.raises(InvalidInput, locked, staticmethod(print)).match("below @staticmethod")
    pytest.raises(InvalidInput, locked, Order).match("a function")
    pytest.raises(InvalidInput, locked(lambda: asyncio.sleep(0))).match("returned a coroutine")
    assert asyncio.run(locked(functools.partial(asyncio.sleep, 0))(result=7)) == 7
