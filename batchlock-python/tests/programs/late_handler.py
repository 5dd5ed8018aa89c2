"""Has an `atexit` handler that runs after any of the package's own."""

import atexit
import sys
import threading


@atexit.register
def look():
    with locker.lock("b") as held:
        print(f"held: {bool(locker.holders('a'))}, and can lock: {not held.is_lost}")


import batchlock  # noqa: E402

locker, is_holding = batchlock.Locker(sys.argv[1], lease=3600), threading.Event()


def hold():
    with locker.lock("a"):
        is_holding.set()
        threading.Event().wait()


threading.Thread(target=hold, daemon=True).start()
is_holding.wait()
