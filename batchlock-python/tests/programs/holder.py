"""Exits when a line of input comes, while a daemon thread holds a key."""

import sys
import threading

import batchlock


def hold():
    locker = batchlock.Locker(sys.argv[1], lease=3600, response_timeout=3600)
    with locker.lock("a"):
        print("holding", flush=True)
        threading.Event().wait()


threading.Thread(target=hold, daemon=True).start()
input()
