"""Waits for ever at some stage, until it is interrupted."""

import asyncio
import signal
import sys
import threading
import time

import redis

import batchlock

url, stage = sys.argv[1:]
locker = batchlock.Locker(url, wait=None, lease=3600, response_timeout=3600)
signal.signal(signal.SIGINT, signal.default_int_handler)


def announce(is_waiting):
    """Needs the GIL while the main thread waits."""

    def watch():
        while not is_waiting():
            time.sleep(0.002)
        print("waiting", flush=True)

    threading.Thread(target=watch, daemon=True).start()


def acquiring():
    announce(lambda: locker.stats().waiting)
    with locker.lock("taken"):
        pass


def awaiting():
    async def main():
        async with locker.lock("taken"):
            pass

    announce(lambda: locker.stats().waiting)
    asyncio.run(main())


def releasing():
    with locker.lock("own") as held:
        redis.from_url(url.partition("?")[0]).client_pause(3_600_000, all=False)
        announce(lambda: held.is_lost)


def closing():
    def is_closing():
        try:
            locker.ping()
        except batchlock.Closed:
            return True

    request = locker.lock("own")
    holder = threading.Thread(target=request.__enter__)
    holder.start()
    holder.join()
    announce(is_closing)
    locker.close()


try:
    globals()[stage]()
except KeyboardInterrupt:
    print(f"interrupted, with {locker.stats().waiting} waiting", flush=True)
    if stage == "releasing":
        redis.from_url(url.partition("?")[0]).client_unpause()
