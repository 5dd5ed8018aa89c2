"""The plain values that a locker takes and returns."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal


@dataclass(frozen=True)
class Permit:
    """A part of a limit that all processes share.

    The permits of a key that are held at once have weights that add up to at most `limit`. With
    `per` it is a rate limit: a permit returns that long after its grant, and not when its block
    ends.
    """

    key: str
    limit: int
    weight: int = 1
    per: float | timedelta | None = None


@dataclass(frozen=True)
class Holder:
    """Who holds a key, as seen at one moment.

    A key that `try_set` or another client has set has a `value`, but no host, pid, label or time.
    """

    key: str
    mode: Literal["exclusive", "shared", "permit", "rate"]
    weight: int
    value: str | None
    ttl: float | None
    """The seconds for which it lasts unless it is renewed, or `None` if it never expires."""
    host: str | None
    pid: int | None
    label: str | None
    acquired_at: float | None
    """About when it was granted, as `time.time()` counts."""


@dataclass(frozen=True)
class Stats:
    """A locker's counts of requests in this process. `held` and `waiting` are as of now."""

    held: int
    waiting: int
    granted: int
    busy: int
    lost: int
    waited: float
    """The seconds that all its requests have waited."""
