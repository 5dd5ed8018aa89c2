"""Passes the crate's events to the logger `batchlock`.

A call's own events are logged by its caller. The others, such as a loss or a reconnection, come
through a pipe, which one daemon thread reads.
"""

import atexit
import contextlib
import contextvars
import logging
import select
import threading

from . import _gevent, _native

_LEVELS = {"DEBUG": logging.DEBUG, "INFO": logging.INFO, "WARN": logging.WARNING}
# The longest that an exit waits for a logging handler, in seconds.
_EXIT_LIMIT = 1

_logger = logging.getLogger("batchlock")


def prepare() -> None:
    """Readies this process for the events of a call that is about to be made."""
    pipe = _native.open_event_pipe(_logger.isEnabledFor(logging.DEBUG))
    if pipe is not None:
        # The reader must not keep the context of whichever request came first.
        contextvars.Context().run(_Reader(pipe).start)


def log_own() -> None:
    for event in _native.take_own_events():
        _log(*event)


def _log(level: str, pairs: list[tuple[str, object]]) -> None:
    fields = dict(pairs)
    message = fields.pop("message")
    details = " ".join(f"{name}={value!r}" for name, value in fields.items())
    _logger.log(_LEVELS[level], "%s: %s", message, details, extra={"batchlock": fields})


class _Reader:
    def __init__(self, pipe: _native.EventPipe) -> None:
        self._pipe = pipe
        self._logging = threading.Lock()

    def start(self) -> None:
        atexit.register(self._stop)
        if _gevent.has_patched_threads():
            _gevent.on_readable(self._pipe, self._log_unread)
            return
        # No thread can start while Python exits.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=self._read, name="batchlock-log", daemon=True).start()

    def _read(self) -> None:
        readable = select.poll()
        readable.register(self._pipe, select.POLLIN)
        while readable.poll():
            self._log_unread()

    def _log_unread(self) -> None:
        with self._logging:
            for event in self._pipe.take():
                # A filter or handler that raises must not end the log.
                with contextlib.suppress(Exception):
                    _log(*event)

    def _stop(self) -> None:
        """Takes the lock for good. Python aborts if it stops a thread that is writing to stderr."""
        if not self._pipe.is_inherited and self._logging.acquire(timeout=_EXIT_LIMIT):
            for event in self._pipe.take():
                _log(*event)
