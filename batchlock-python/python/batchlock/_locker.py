"""The locker's public methods."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import _events, _input, _native
from ._decorator import Decorator
from ._errors import InvalidInput
from ._input import Keys, LockerOptions, LockOptions, Options, Permits, Time
from ._nesting import Nesting
from ._records import Holder, Stats
from ._request import Held, Request
from ._stalls import Claim, Stalls
from ._waiting import await_call, block_on

if TYPE_CHECKING:
    from typing_extensions import Unpack

Function = TypeVar("Function", bound=Callable[..., Any])


class Locker:
    """Takes locks. Make one for each program, and share it between threads and event loops.

    `url` is such as `redis://127.0.0.1`, or `memory://` for tests. A list of three or more is a
    quorum. The locker connects when it is first used, and again in the child of a `fork`.

    A time is in seconds, or a `timedelta`. These options are also defaults for each request:

    - `wait`: how long to wait for busy keys. The default is 30 s, and `None` is for ever.
    - `lease`: how long keys outlive a holder that has crashed. The default is 10 s.
    - `max_hold`: when the lock counts as lost, even if the body goes on. The default is never.
    - `keep`: how long keys stay with this locker for its next requests. The default is 0.
    - `on_lost`: `"finish"` lets a body run on after a loss, and raises nothing.

    Each method that asks Redis has a twin for async code, whose name begins with `a`.
    """

    def __init__(self, url: str | Sequence[str], **options: Unpack[LockerOptions]) -> None:
        settings = _input.options(options, _input.LOCKER_OPTIONS)
        self._native = _native.Locker(_input.urls(url), settings)
        self._max_keys = settings.get("max_keys", _input.DEFAULT_MAX_KEYS)
        self._wait, self._on_lost = settings.get("wait"), settings.get("on_lost")
        self._nesting, self._stalls = Nesting(), Stalls()

    def lock(
        self,
        keys: Keys = (),
        *,
        shared: Keys = (),
        permits: Permits = (),
        **options: Unpack[LockOptions],
    ) -> Request:
        """A request for a whole batch, to enter with `with` or `async with`.

        It holds `keys` alone, and reads `shared` beside other readers. A `str` is one key. A block
        borrows the keys that the blocks around it hold, in the same task, greenlet or thread.

        `label` tells others who the holder is. `resume` is a ticket from `Held.detach`.
        """
        exclusive, read = self._keys("keys", keys), self._keys("shared", shared)
        terms = _input.permits(permits, self._max_keys)
        checked = self._options(options, _input.LOCK_OPTIONS)

        def make_claim(parent: _native.Hold | None) -> Claim:
            hold = self._native.lock(exclusive, read, terms, checked, parent)
            return Claim(hold, exclusive, read)

        may_wait = checked.get("wait", self._wait) != 0 and "resume" not in checked
        return Request(self._nesting, self._stalls, make_claim, may_wait)

    def lock_any(self, keys: Keys, at_most: int, **options: Unpack[Options]) -> Request:
        """A request for the first `at_most` of `keys` that are free. It may get none.

        It never waits for a holder. `Held.keys` says which it got, and `Held.split` lets each be
        freed by itself.
        """
        candidates, most = self._keys("keys", keys), _input.count("at_most", at_most)
        checked = self._options(options, _input.OPTIONS)

        def make_claim(parent: _native.Hold | None) -> Claim:
            return Claim(self._native.lock_any(candidates, most, checked, parent), [], [])

        return Request(self._nesting, self._stalls, make_claim, False)

    def locked(
        self, *keys: Keys, shared: Keys = (), permits: Permits = (), **options: Unpack[Options]
    ) -> Callable[[Function], Function]:
        """Decorates a `def` or an `async def`, so that each call runs in a block of `lock`.

        Every key, and the `label`, is a template that the call's arguments fill in: `"user:{id}"`,
        `"order:{order.id}"`, or `"sku:{skus[..]}"` for each element of a list.
        """
        checked = _input.options(options, _input.OPTIONS)
        decorator = Decorator(self.lock, keys, shared, permits, checked)
        return cast("Callable[[Function], Function]", decorator)

    def enclosing(self, key: str) -> Held | None:
        """The innermost block around the calling code that has `key`. It does not ask Redis."""
        _input.text("key", key)
        holds = (hold for hold in self._nesting.enclosing() if hold.fence(key) is not None)
        return next((Held(hold, self._nesting, self._stalls) for hold in holds), None)

    def holders(self, keys: Keys) -> list[Holder]:
        """Who holds each of `keys`, in order of key. Free keys are left out."""
        return [Holder(**fields) for fields in block_on(self._holders(keys))]

    async def aholders(self, keys: Keys) -> list[Holder]:
        """`holders`, for async code."""
        return [Holder(**fields) for fields in await await_call(self._holders(keys))]

    def force_release(self, keys: Keys) -> int:
        """Frees `keys` whoever holds them, and returns how many it freed.

        A holder learns of its loss at its next renewal, and works unprotected until then.
        """
        return block_on(self._force_release(keys))

    async def aforce_release(self, keys: Keys) -> int:
        """`force_release`, for async code."""
        return await await_call(self._force_release(keys))

    def try_set(self, key: str, value: str, ttl: Time) -> bool:
        """Sets `key` to `value` for `ttl` if it is free, and returns whether it did.

        A lock prevents overlap; this prevents repetition. Give each caller its own value.
        """
        return block_on(self._try_set(key, value, ttl))

    async def atry_set(self, key: str, value: str, ttl: Time) -> bool:
        """`try_set`, for async code."""
        return await await_call(self._try_set(key, value, ttl))

    def ping(self) -> None:
        """Checks that Redis runs the locker's scripts and takes writes."""
        block_on(self._native.ping(self._prepare_call()))

    async def aping(self) -> None:
        """`ping`, for async code."""
        await await_call(self._native.ping(self._prepare_call()))

    def stats(self) -> Stats:
        """This locker's counts. It does not ask Redis."""
        return Stats(**self._native.stats())

    def close(self) -> None:
        """Waits for every block to end, and stops the locker.

        Waiting and new requests raise `Closed`, except those inside a block that is still running.
        A program need not call this before it exits.
        """
        self._check_close()
        self._stalls.prepare_close()
        block_on(self._native.close())

    async def aclose(self) -> None:
        """`close`, for async code."""
        self._check_close()
        await await_call(self._native.close())

    def __reduce__(self) -> str:
        raise InvalidInput(
            "a Locker cannot be pickled or copied; make one in each module or process"
        )

    def _keys(self, name: str, keys: Keys) -> list[str]:
        return _input.keys(name, keys, self._max_keys)

    def _options(self, options: Options, checks: dict[str, _input.Check]) -> dict[str, Any]:
        checked = _input.options(options, checks)
        if self._on_lost:
            checked.setdefault("on_lost", self._on_lost)
        return checked

    def _prepare_call(self) -> _native.Hold | None:
        """Returns the block around the caller, whose calls are served even during a `close`."""
        _events.prepare()
        return self._nesting.parent()

    def _holders(self, keys: Keys) -> _native.Call[list[dict[str, Any]]]:
        return self._native.holders(self._keys("keys", keys), self._prepare_call())

    def _force_release(self, keys: Keys) -> _native.Call[int]:
        return self._native.force_release(self._keys("keys", keys), self._prepare_call())

    def _try_set(self, key: str, value: str, ttl: Time) -> _native.Call[bool]:
        checked = _input.text("key", key), _input.text("value", value), _input.seconds("ttl", ttl)
        return self._native.try_set(*checked, self._prepare_call())

    def _check_close(self) -> None:
        if self._nesting.parent() is not None:
            raise InvalidInput(
                "close() waits for every block to end, and was called inside one; call it later"
            )
