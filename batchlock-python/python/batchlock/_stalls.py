"""Fails a plain call that would block an event loop while it waits for one of that loop's tasks."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakSet

from . import _native
from ._errors import Busy, InvalidInput


@dataclass(eq=False)
class Claim:
    """The keys that one block has, or waits for."""

    hold: _native.Hold
    exclusive: list[str]
    shared: list[str]


class Stalls:
    """Knows the claims that one locker has on each event loop, for as long as they are in use."""

    def __init__(self) -> None:
        self._claims: WeakKeyDictionary[object, WeakSet[Claim]] = WeakKeyDictionary()

    def add(self, claim: Claim, loop: asyncio.AbstractEventLoop) -> None:
        claims = self._claims.get(loop)
        if claims is None:
            claims = self._claims[loop] = WeakSet()
        claims.add(claim)

    def check_wait(self, claim: Claim, lenders: Iterable[_native.Hold]) -> None:
        """Raises `Busy` if another task here has a key of `claim`, or is ahead in its queue."""
        borrowed = {key for hold in lenders for key in hold.keys()}  # noqa: SIM118
        written = set(claim.exclusive) - borrowed
        wanted = written | (set(claim.shared) - borrowed)
        for other in self._on_this_loop():
            if keys := wanted.intersection(other.exclusive) | written.intersection(other.shared):
                error = Busy(
                    f"the lock is busy: key {min(keys)!r} is held or awaited by another task of "
                    "this event loop, which cannot run while a plain `with` blocks the loop; use "
                    "`async with`, or move the call into asyncio.to_thread"
                )
                error.key, error.is_deadlock = min(keys), True
                raise error

    def prepare_close(self) -> None:
        """Ends the waits on this loop, since it could not release a grant that is on its way."""
        claims = self._on_this_loop()
        if any(claim.hold.has_guard for claim in claims):
            raise InvalidInput(
                "close() would block this event loop while it waits for a task there to release "
                "its keys; use `await locker.aclose()`"
            )
        for claim in claims:
            claim.hold.abandon()

    def _on_this_loop(self) -> list[Claim]:
        loop = asyncio._get_running_loop()
        claims = self._claims.get(loop, ()) if loop else ()
        return [claim for claim in claims if claim.hold.has_guard or claim.hold.is_waiting]
