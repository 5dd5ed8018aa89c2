"""Forks in one of several ways. A child that hangs is killed by its alarm, and says where."""

import asyncio
import ctypes
import faulthandler
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings

import batchlock

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
locker = batchlock.Locker(sys.argv[1], lease=3600, response_timeout=20)


def fork(call=os.fork):
    if (pid := call()) == 0:
        faulthandler.enable()
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(30)
    return pid


def fork_stopped():
    if (pid := os.fork()) == 0:
        signal.raise_signal(signal.SIGSTOP)
    return pid


def reap(pid):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status == 0, status


def holder_of(key):
    with locker.lock(key, wait=0):
        return locker.holders(key)[0].pid


async def aholder_of(key):
    async with locker.lock(key, wait=0):
        return (await locker.aholders(key))[0].pid


def raises(error, function, *args):
    try:
        function(*args)
    except error:
        return True


def wait_for_a_logged_loss():
    logger, is_logged = logging.getLogger("batchlock"), threading.Event()
    logger.addFilter(lambda record: is_logged.set())
    with locker.lock("brief", max_hold=0.3, on_lost="finish"):
        is_logged.wait()


def inside_a_block(call=os.fork):
    try:
        with locker.lock("a") as held:
            token = held.fence_token()
            if pid := fork(call):
                reap(pid)
                assert locker.holders("a")[0].pid == os.getpid() and not held.is_lost
                return
            assert held.is_lost and held.fence_token() == token
            assert locker.enclosing("a") is None and locker.stats().held == 0
            assert raises(batchlock.Busy, holder_of, "a") and raises(batchlock.Lost, held.detach, 9)
            assert holder_of("b") == asyncio.run(aholder_of("b")) == os.getpid()
            wait_for_a_logged_loss()
    except batchlock.Lost as lost:
        assert pid == 0 and "forked" in str(lost)
        del held
        gc.collect()
        locker.close()
        sys.exit()
    raise AssertionError("the child's block raised nothing")


def without_hooks():
    """uWSGI forks in C, and by default runs none of Python's hooks."""
    with locker.lock("a"):
        # No other thread may be waiting for the GIL, as without the hooks it is not reset.
        while threading.active_count() < 2:
            time.sleep(0)
    inside_a_block(ctypes.PyDLL(None).fork)


def under_load():
    async def churn():
        while not is_done.is_set():
            async with locker.lock(["hot", "keys"]):
                pass

    is_done = threading.Event()
    threads = [threading.Thread(target=lambda: asyncio.run(churn())) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(100):
            if pid := fork():
                reap(pid)
                continue
            gc.collect()
            os._exit(holder_of("child") != asyncio.run(aholder_of("child")))
    finally:
        is_done.set()
    for thread in threads:
        thread.join()
    assert locker.stats().lost == 0


def during_first_use():
    """Whatever is made on first use may be half made when another thread forks."""

    def use():
        key = f"key of {os.getpid()}"
        assert holder_of(key) == asyncio.run(aholder_of(key)) and locker.stats().granted == 2

    # asyncio makes things on first use too, and is not under test.
    asyncio.run(asyncio.sleep(0))
    # This thread then gets the GIL, and forks, whenever the other lets go of it.
    sys.setswitchinterval(1e-6)
    user, children = threading.Thread(target=use), []
    user.start()
    while not children or user.is_alive():
        children.append(fork(fork_stopped))
        if children[-1] == 0:
            use()
            os._exit(0)
    try:
        while children:
            os.waitpid(pid := children.pop(), os.WUNTRACED)
            os.kill(pid, signal.SIGCONT)
            reap(pid)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)


def pool():
    with locker.lock("a"), multiprocessing.get_context("fork").Pool(3) as workers:
        assert os.getpid() not in workers.map(holder_of, map(str, range(30)))
        assert raises(batchlock.Busy, workers.apply, holder_of, ["a"])


def unused():
    """A locker that has only been made has no thread, so a fork is as safe as without it."""
    assert len(os.listdir("/proc/self/task")) == 1 if sys.platform == "linux" else True
    request = locker.lock("a")
    if pid := fork():
        return reap(pid)
    with request:
        sys.exit()


globals()[sys.argv[2]]()
print("passed")
