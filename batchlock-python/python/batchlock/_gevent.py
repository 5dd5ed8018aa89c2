"""Waits through gevent's hub, since to block the thread would stop the greenlet that has the key.

The package does not depend on gevent, and never imports it first.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from . import _native
from ._doorbell import Doorbell

_READ = 1

_doorbells: WeakKeyDictionary[Any, "_HubDoorbell"] = WeakKeyDictionary()


def can_switch() -> bool:
    """Whether this thread has a hub, and is not running in it."""
    hubs = sys.modules.get("gevent._hub_local")
    hub = hubs and hubs.get_hub_if_exists()
    return hub is not None and hub is not sys.modules["greenlet"].getcurrent()


def has_patched_threads() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("threading"))


def wait(call: _native.Call, after_poll: Callable[[], None] = lambda: None) -> None:
    """Runs other greenlets until `call` is done."""
    if not can_switch():
        return
    hub = sys.modules["gevent"].get_hub()
    doorbell = _doorbells.get(hub)
    if doorbell is None or doorbell.pipe.is_inherited:
        doorbell = _doorbells[hub] = _HubDoorbell(hub)
    doorbell.wait(call, after_poll)


def on_readable(pipe: _native.EventPipe, read: Callable[[], None]) -> None:
    """Runs `read` in a new greenlet whenever `pipe` is readable, without keeping the hub alive."""
    gevent = sys.modules["gevent"]
    watcher = gevent.get_hub().loop.io(pipe.fileno(), _READ, ref=False)

    def spawn_reader() -> None:
        watcher.stop()
        if not pipe.is_inherited:
            gevent.spawn(read).link(lambda _: watcher.start(spawn_reader))

    watcher.start(spawn_reader)


class _HubDoorbell(Doorbell):
    def __init__(self, hub: Any) -> None:
        super().__init__()
        self._watcher = hub.loop.io(self.pipe.fileno(), _READ)
        self._waiters = 0

    def wait(self, call: _native.Call, after_poll: Callable[[], None]) -> None:
        rung = import_module("gevent.event").Event()
        # The watcher runs only while someone waits, so that it does not keep the hub alive.
        self._waiters += 1
        try:
            if not self._watcher.active:
                self._watcher.start(self.answer)
            while not self.poll(call, rung.set):
                after_poll()
                rung.wait()
                rung.clear()
        finally:
            self.forget(call)
            self._waiters -= 1
            if not self._waiters:
                self._watcher.stop()
