"""A `with` block's request, and its body's view of the keys."""

import asyncio
from collections.abc import Callable

from . import _events, _gevent, _input, _native
from ._errors import InvalidInput, Lost
from ._nesting import Nesting
from ._stalls import Claim, Stalls
from ._waiting import await_call, block_on
from ._watch import LossWatch


class Held:
    """The keys that a block holds. It may be passed to other threads and tasks."""

    def __init__(self, hold: _native.Hold, nesting: Nesting, stalls: Stalls) -> None:
        self._hold, self._nesting, self._stalls = hold, nesting, stalls

    @property
    def keys(self) -> list[str]:
        """The distinct keys, sorted. A rate is spent and not held, so it is not among them."""
        return self._hold.keys()

    @property
    def is_lost(self) -> bool:
        """Whether a key was lost, or the block has ended. It does not ask Redis."""
        return self._hold.is_lost

    @property
    def time_left(self) -> float:
        """The seconds for which the keys are sure to stay held, even with no further renewal."""
        return self._hold.time_left

    def fence(self, key: str) -> int | None:
        """A number that grows with each exclusive grant of `key`, or `None` if it is not held."""
        return self._hold.fence(_input.text("key", key))

    def fence_token(self) -> str:
        """One text for the whole batch, to pass to `batchlock_fence`. See `batchlock.sql`."""
        return self._hold.fence_token()

    def split(self) -> "list[Request]":
        """Makes a request for each key, which is already granted, and is freed as its block ends.

        Any that has not been entered is freed when this block ends.
        From now on, this `Held` counts as lost.
        """
        return [self._part(hold) for hold in self._hold.split()]

    def detach(self, ttl: _input.Time) -> str:
        """Leaves the keys locked for `ttl`, with no renewal, and returns a ticket for them.

        Any process can take them over, once, with `locker.lock(keys, resume=ticket)`. The rest of
        this block runs without the lock.
        """
        return block_on(self._hold.detach(_input.seconds("ttl", ttl)))

    async def adetach(self, ttl: _input.Time) -> str:
        """`detach`, for async code."""
        return await await_call(self._hold.detach(_input.seconds("ttl", ttl)))

    def __repr__(self) -> str:
        return f"<batchlock.Held keys={self.keys!r} is_lost={self.is_lost}>"

    def _part(self, hold: _native.Hold) -> "Request":
        return Request(self._nesting, self._stalls, lambda _: Claim(hold, [], []), False)


class Request(_native.Block):
    """A request for a batch of keys. Enter it once, with `with` or `async with`.

    The keys are free again before the code after the block runs. If the lock is lost meanwhile, the
    block raises `Lost`: an async body is cancelled first, and a plain one runs to its end.
    """

    # The base class reads these as the block ends.
    _hold: _native.Hold
    _cooperative_wait: Callable[[_native.Call], None] | None = None

    _watch: LossWatch | None = None

    def __init__(
        self,
        nesting: Nesting,
        stalls: Stalls,
        make_claim: Callable[[_native.Hold | None], Claim],
        may_wait: bool,
    ) -> None:
        self._nesting, self._stalls, self._may_wait = nesting, stalls, may_wait
        self._unused = [make_claim]

    def __enter__(self) -> Held:
        parent = self._nesting.parent()
        hold = self._prepare(parent)
        try:
            if loop := asyncio._get_running_loop():
                if self._may_wait:
                    self._stalls.check_wait(self._claim, self._nesting.enclosing())
                self._stalls.add(self._claim, loop)
            block_on(hold.acquire())
            if _gevent.can_switch():
                self._cooperative_wait = _gevent.wait
            return self._enter(parent)
        except BaseException:
            hold.abandon()
            raise

    async def __aenter__(self) -> Held:
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        parent = self._nesting.parent()
        if task is None:
            raise InvalidInput("`async with` on a lock must run in an asyncio task")
        hold = self._prepare(parent)
        try:
            self._stalls.add(self._claim, task.get_loop())
            await await_call(hold.acquire())
            if not hold.ignores_loss:
                self._watch = LossWatch(hold, task)
            return self._enter(parent)
        except BaseException:
            hold.abandon()
            raise

    def _prepare(self, parent: _native.Hold | None) -> _native.Hold:
        try:
            make_claim = self._unused.pop()  # This is atomic, should two threads share the request.
        except IndexError:
            raise InvalidInput(
                "this request has been entered before; call locker.lock() again for each block"
            ) from None
        _events.prepare()
        self._claim = make_claim(parent)
        self._hold = self._claim.hold
        return self._hold

    def _enter(self, parent: _native.Hold | None) -> Held:
        self._hold.enter(parent)
        self._nesting.push(self._hold)
        return Held(self._hold, self._nesting, self._stalls)

    async def _await_release(
        self, release: "_native.Call[None]", raised: BaseException | None
    ) -> None:
        was_cancelled_by_loss = self._watch is not None and self._watch.stop()
        self._watch = None
        if isinstance(raised, GeneratorExit):  # A coroutine that is being closed may not wait.
            return
        try:
            await await_call(release)
        except Lost:
            is_ours = was_cancelled_by_loss and isinstance(raised, asyncio.CancelledError)
            if is_ours or self._gives_way_to_loss(raised):
                raise
