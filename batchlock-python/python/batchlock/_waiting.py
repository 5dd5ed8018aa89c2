"""Waits for a native call: on a thread, in a greenlet, or in an asyncio task."""

import asyncio
import contextvars
import threading
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary, ref

from . import _events, _gevent, _native
from ._doorbell import Doorbell

T = TypeVar("T")

# Python handles a signal only between two waits, and only on its main thread.
_OTHER_THREADS_PAUSE = 5.0

# Only its loop keeps a doorbell alive. So the tasks of a loop that is closed can be collected,
# which frees their keys.
_doorbells: WeakKeyDictionary[asyncio.AbstractEventLoop, ref[Doorbell]] = WeakKeyDictionary()


def block_on(call: "_native.Call[T]") -> T:
    try:
        _gevent.wait(call, _events.log_own)
        _native.Spin(call).run()
        pause = _native.SIGNAL_PAUSE
        while not call.wait(pause):
            _events.log_own()
            if threading.current_thread() is not threading.main_thread():
                pause = _OTHER_THREADS_PAUSE
    finally:
        call.cancel()
        _events.log_own()
    return call.result()


async def await_call(call: "_native.Call[T]") -> T:
    loop = asyncio.get_running_loop()
    doorbell = doorbell_of(loop)
    try:
        spin = _native.Spin(call)
        while spin.step():
            await asyncio.sleep(0)
        while not doorbell.poll(call, partial(_resolve, rung := loop.create_future())):
            _events.log_own()
            await rung
    finally:
        call.cancel()
        doorbell.forget(call)
        _events.log_own()
    return call.result()


def doorbell_of(loop: asyncio.AbstractEventLoop) -> Doorbell:
    known = _doorbells.get(loop)
    doorbell = None if known is None else known()
    if doorbell is None or doorbell.pipe.is_inherited:
        doorbell = Doorbell()
        # The loop must not keep the context of whichever request came first.
        contextvars.Context().run(loop.add_reader, doorbell.pipe.fileno(), doorbell.answer)
        _doorbells[loop] = ref(doorbell)
    return doorbell


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
