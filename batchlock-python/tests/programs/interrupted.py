"""Takes locks in a loop, while a timer raises `KeyboardInterrupt` at random moments."""

import contextvars
import random
import signal
import sys
import time

import batchlock

locker, dice = batchlock.Locker(sys.argv[1]), random.Random(int(sys.argv[2]))
kept_alive = []


@locker.locked("b", shared="c")
def inner():
    pass


def cycle():
    with locker.lock(["a", "b"]):
        inner()


def interrupt(*_):
    raise KeyboardInterrupt


def cycle_until_interrupted():
    """It is a function, since in Python 3.13.0 an interrupt in a loop can escape its `try`."""
    signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-6, span))
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        cycle()
    # This runs the handler, if it is still due.
    signal.pthread_sigmask(signal.SIG_BLOCK, [])


def time_a_cycle():
    start = time.monotonic()
    cycle()
    return time.monotonic() - start


# Python ignores an exception that is raised in a destructor, and so may miss an interrupt.
sys.unraisablehook = lambda ignored: None
signal.signal(signal.SIGALRM, interrupt)
span = 2 * min(time_a_cycle() for _ in range(20))
for _ in range(4000):
    try:
        cycle_until_interrupted()
    except KeyboardInterrupt as error:
        # With its frames alive, no destructor can do the release.
        kept_alive.append(error)
    assert (locker.stats().held, locker.stats().waiting) == (0, 0), kept_alive[-1].__traceback__

assert len(kept_alive) > 2000
contextvars.Context().run(cycle)
assert locker.holders(["a", "b", "c"]) == []
print("no leak")
