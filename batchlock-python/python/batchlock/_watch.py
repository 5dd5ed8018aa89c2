"""Cancels an async body when its lock is lost."""

import asyncio
import sys
from contextvars import Context
from weakref import WeakKeyDictionary

from . import _native
from ._waiting import doorbell_of

_LONGEST_TIMER = 3600.0


class LossWatch:
    """Watches a hold for the current task.

    The crate tells it of a loss. It also keeps a timer for the end of the lease: after a freeze,
    the task could otherwise run before the crate's thread does.
    """

    def __init__(self, hold: _native.Hold, task: "asyncio.Task[object]") -> None:
        self._hold, self._task, self._lost = hold, task, hold.lost()
        self._doorbell = doorbell_of(task.get_loop())
        self._timer: asyncio.TimerHandle | None = None
        self._earlier_cancellations = _cancelling(task)
        self._has_cancelled = False
        self._arm()

    def stop(self) -> bool:
        """Returns whether this watch has cancelled the task, and nobody else has since it began."""
        self._disarm()
        return self._has_cancelled and _uncancel(self._task) <= self._earlier_cancellations

    def _arm(self) -> None:
        # The task is cancelled only from a callback, so that its body is sure to see that.
        is_lost = self._doorbell.poll(self._lost, self._check)
        time_left = 0 if is_lost else min(self._hold.time_left, _LONGEST_TIMER)
        # A cancelled timer stays in the loop for a while, and must not keep the task's context.
        self._timer = self._task.get_loop().call_later(time_left, self._check, context=Context())

    def _disarm(self) -> None:
        self._doorbell.forget(self._lost)
        if self._timer is not None:
            self._timer.cancel()

    def _check(self) -> None:
        self._disarm()
        if not self._hold.has_guard:
            return
        if self._hold.is_lost:
            self._has_cancelled = _cancel(self._task)
        else:
            self._arm()


if sys.version_info >= (3, 11):

    def _cancelling(task: "asyncio.Task[object]") -> int:
        return task.cancelling()

    def _cancel(task: "asyncio.Task[object]") -> bool:
        return task.cancel()

    def _uncancel(task: "asyncio.Task[object]") -> int:
        return task.uncancel()

else:
    # Python 3.10 does not count a task's cancellations, so the watches count their own.
    _counts: WeakKeyDictionary["asyncio.Task[object]", int] = WeakKeyDictionary()

    def _cancelling(task: "asyncio.Task[object]") -> int:
        return _counts.get(task, 0)

    def _cancel(task: "asyncio.Task[object]") -> bool:
        _counts[task] = _cancelling(task) + 1
        return task.cancel()

    def _uncancel(task: "asyncio.Task[object]") -> int:
        _counts[task] -= 1
        return _counts[task]
