"""Checks users' arguments, and turns them into the plain types that the native module takes.

The crate checks the values that it has limits for, such as a key's length or the least lease.
"""

import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from itertools import islice
from typing import Any, Literal, TypedDict

from ._errors import InvalidInput
from ._records import Permit

Time = float | timedelta
Keys = str | Iterable[str]
Permits = Permit | Iterable[Permit]
Pem = str | bytes
PermitFields = tuple[str, int, int, float | None]
Check = Callable[[str, Any], object]

DEFAULT_MAX_KEYS = 10_000
_MOST_COUNT = 2**32 - 1
# Repeated keys do not count against `max_keys`, but an endless iterator must still be stopped.
_MOST_REPEATS = 250_000


class _Defaults(TypedDict, total=False):
    wait: Time | None
    lease: Time
    max_hold: Time | None
    keep: Time
    on_lost: Literal["cancel", "finish"]


class Options(_Defaults, total=False):
    label: str


class LockOptions(Options, total=False):
    resume: str


class LockerOptions(_Defaults, total=False):
    prefix: str
    grace: Time
    allow_eviction: bool
    response_timeout: Time
    max_keys: int
    min_replicas: int
    credentials: tuple[str, str]
    sentinel_credentials: tuple[str, str]
    tls_roots: Pem
    tls_identity: tuple[Pem, Pem]
    tls_server_name: str
    tls_insecure: bool


def wrong(name: str, value: object, expected: str) -> InvalidInput:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # Python refuses to write out a huge integer.
        shown = "too long to show"
    return InvalidInput(f"{name} must be {expected}, but is {shown} ({type(value).__name__})")


def _wrong_secret(name: str, value: object, expected: str) -> InvalidInput:
    """Like `wrong`, for a value that may contain a password."""
    return InvalidInput(f"{name} must be {expected}, but is a {type(value).__name__}")


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise wrong(name, value, "a str")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise wrong(name, value, "valid Unicode, with no lone surrogate") from None
    return value


def seconds(name: str, value: object) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, (int, float, numbers.Real)):
        raise wrong(name, value, "a number of seconds or a timedelta")
    if not number >= 0:  # type: ignore[operator]  # This is also true of NaN.
        raise wrong(name, value, "zero or more")
    try:
        return float(number)
    except OverflowError:
        return math.inf


def count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise wrong(name, value, "an int")
    if not 0 <= (number := operator.index(value)) <= _MOST_COUNT:
        raise wrong(name, value, f"from 0 to {_MOST_COUNT}")
    return number


def keys(name: str, value: object, max_keys: int) -> list[str]:
    """One key, or an iterable of them, as a list."""
    found = [value] if isinstance(value, str) else _listed(name, value, "a str", max_keys)
    try:
        "".join(found).encode()  # This checks them all much faster than a loop.
    except (TypeError, UnicodeEncodeError):
        return [text(f"each key in {name}", key) for key in found]
    return found


def permits(value: object, max_keys: int) -> list[PermitFields]:
    found = (
        [value] if isinstance(value, Permit) else _listed("permits", value, "a Permit", max_keys)
    )
    return [_permit(permit) for permit in found]


def urls(value: object) -> list[str]:
    found = list(value) if isinstance(value, (list, tuple)) else [value]
    return [_secret("a URL", url) for url in found]


def options(given: Mapping[str, object], checks: Mapping[str, Check]) -> dict[str, Any]:
    checked = {}
    for name, value in given.items():
        if name not in checks:
            raise InvalidInput(f"there is no option {name!r} here; there are {', '.join(checks)}")
        checked[name] = checks[name](name, value)
    return checked


def _listed(name: str, value: Any, one: str, max_keys: int) -> list[Any]:
    most = max_keys + max(max_keys, _MOST_REPEATS)
    if type(value) in (list, tuple) and len(value) <= most:
        return list(value)
    if isinstance(value, (str, bytes, bytearray)) or not isinstance(value, Iterable):
        raise wrong(name, value, f"{one} or an iterable of them")
    if len(found := list(islice(value, most + 1))) > most:
        raise InvalidInput(f"{name} has more than {max_keys} keys; split it or raise max_keys")
    return found


def _permit(permit: object) -> PermitFields:
    if not isinstance(permit, Permit):
        raise wrong("each of permits", permit, "a Permit")
    per = None if permit.per is None else seconds("per", permit.per)
    limit, weight = count("limit", permit.limit), count("weight", permit.weight)
    return text("a permit's key", permit.key), limit, weight, per


def _seconds_or_forever(name: str, value: object) -> float:
    return math.inf if value is None else seconds(name, value)


def _on_lost(name: str, value: object) -> str:
    if not isinstance(value, str) or value not in ("cancel", "finish"):
        raise wrong(name, value, "'cancel' or 'finish'")
    return value


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(name, value, "True or False")
    return value


def _secret(name: str, value: object) -> str:
    try:
        return text(name, value)
    except InvalidInput:
        raise _wrong_secret(name, value, "a str of valid Unicode") from None


def _pem(name: str, value: object) -> str:
    pem = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(pem, str) or "-----BEGIN" not in pem:
        raise _wrong_secret(name, value, "the contents of a PEM file, and not its path")
    return _secret(name, pem)


def _pair_of(check: Check) -> Check:
    def check_pair(name: str, value: object) -> tuple[object, object]:
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            raise _wrong_secret(name, value, "a pair")
        return check(f"each part of {name}", value[0]), check(f"each part of {name}", value[1])

    return check_pair


_DEFAULTS: dict[str, Check] = {
    "wait": _seconds_or_forever,
    "lease": seconds,
    "max_hold": _seconds_or_forever,
    "keep": seconds,
    "on_lost": _on_lost,
}
OPTIONS: dict[str, Check] = {**_DEFAULTS, "label": text}
LOCK_OPTIONS: dict[str, Check] = {**OPTIONS, "resume": _secret}
LOCKER_OPTIONS: dict[str, Check] = {
    **_DEFAULTS,
    "prefix": text,
    "grace": seconds,
    "allow_eviction": _flag,
    "response_timeout": seconds,
    "max_keys": count,
    "min_replicas": count,
    "credentials": _pair_of(_secret),
    "sentinel_credentials": _pair_of(_secret),
    "tls_roots": _pem,
    "tls_identity": _pair_of(_pem),
    "tls_server_name": text,
    "tls_insecure": _flag,
}
