"""Finds the blocks that enclose the running code. Only those lend it their keys.

A block encloses code that has both its context and its owner. The context alone is not enough,
since a new task gets a copy. Nor is the owner: a pool's thread may enter a block for one request,
as FastAPI does for a dependency, and then serve another.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from weakref import ref

from . import _native


@dataclass(slots=True)
class _Link:
    nesting: "Nesting"
    owner: object
    hold: _native.Hold
    outer: "_Link | None"


# A block that ends leaves its link here, because it may end in another context.
_innermost: ContextVar[_Link | None] = ContextVar("batchlock", default=None)


class Nesting:
    """The nested blocks of one locker."""

    def enclosing(self) -> Iterator[_native.Hold]:
        """The blocks around the running code, innermost first."""
        link = _skip_ended(_innermost.get())
        owner = link and _owner()
        while link is not None:
            link.outer = _skip_ended(link.outer)
            if link.nesting is self and link.owner == owner:
                yield link.hold
            link = link.outer

    def parent(self) -> _native.Hold | None:
        return next(self.enclosing(), None)

    def push(self, hold: _native.Hold) -> None:
        _innermost.set(_Link(self, _owner(), hold, _skip_ended(_innermost.get())))


def _skip_ended(link: _Link | None) -> _Link | None:
    while link is not None and not link.hold.has_guard:
        link = link.outer
    return link


def _owner() -> object:
    """Names the running task, or else thread, and its greenlet. It keeps none of them alive."""
    loop = asyncio._get_running_loop()
    runner = (loop and asyncio.current_task(loop)) or threading.current_thread()
    greenlets = sys.modules.get("greenlet")
    greenlet = greenlets and greenlets.getcurrent()
    # A thread's main greenlet is left out, so that importing greenlet changes no owner.
    return ref(runner), None if greenlet is None or greenlet.parent is None else ref(greenlet)
