"""Exits while an event is being logged."""

import logging
import threading
import time

import batchlock

is_logging = threading.Event()


def delay(record):
    is_logging.set()
    time.sleep(0.05)
    print(record.batchlock["event"])


logging.getLogger("batchlock").addFilter(delay)
with batchlock.Locker("memory://").lock("a", max_hold=0.3, on_lost="finish"):
    is_logging.wait()
