"""Lets an event loop wait for calls, through one pipe that Rust's threads write to."""

from collections.abc import Callable

from . import _native


class Doorbell:
    """The loop calls `answer` whenever `pipe` is readable."""

    def __init__(self) -> None:
        self.pipe = _native.Doorbell()
        self.callbacks: dict[int, Callable[[], None]] = {}

    def poll(self, call: _native.Call, callback: Callable[[], None]) -> bool:
        """Returns whether `call` is done. If not, `callback` runs when it is time to ask again."""
        self.callbacks[id(call)] = callback
        return call.poll(self.pipe, id(call))

    def forget(self, call: _native.Call) -> None:
        self.callbacks.pop(id(call), None)

    def answer(self) -> None:
        # In a forked child the pipe is the parent's, and each call that waits on it is to fail.
        for number in list(self.callbacks) if self.pipe.is_inherited else self.pipe.take():
            if callback := self.callbacks.pop(number, None):
                callback()
