"""Tries for the key `a` until a line of input comes. It fails if it ever gets it."""

import itertools
import select
import sys

import batchlock

locker = batchlock.Locker(sys.argv[1], wait=0)
for attempt in itertools.count():
    try:
        with locker.lock("a"):
            sys.exit("it got the key")
    except batchlock.Busy:
        if attempt == 0:
            print("busy", flush=True)
    if select.select([sys.stdin], [], [], 0.01)[0]:
        break
print("always busy")
