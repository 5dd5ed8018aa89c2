"""Exits while threads and tasks hold keys, wait for them, take them in a loop, and lose them."""

import asyncio
import contextlib
import itertools
import sys
import threading
import time

import batchlock

url, number, ending = sys.argv[1:]
locker = batchlock.Locker(url, prefix=f"lock:{number}:", lease=3600, wait=None)
cycles = itertools.count()


def hold(key):
    with locker.lock(key):
        threading.Event().wait()


def churn():
    while True:
        with locker.lock("hot", shared="all"):
            next(cycles)


def lose():
    """Each loss is logged to standard error."""
    while True:
        with contextlib.suppress(batchlock.Lost), locker.lock("brief", max_hold=0.005):
            time.sleep(0.006)


async def ahold(key):
    async with locker.lock(key):
        await asyncio.Future()


async def achurn():
    while True:
        async with locker.lock("hot"):
            await asyncio.sleep(0)


async def start(key):
    tasks.extend(asyncio.create_task(ahold(key)) for _ in range(3))
    await asyncio.sleep(0)


def daemon(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


tasks, stopped_loop = [], asyncio.new_event_loop()
running_loop = asyncio.new_event_loop()
for work in start("running"), achurn():
    asyncio.run_coroutine_threadsafe(work, running_loop)
for target in [running_loop.run_forever, churn, churn, lose]:
    daemon(target)
for _ in range(3):
    daemon(hold, "thread")
stopped_loop.run_until_complete(start("stopped"))
while len(locker.holders(["running", "stopped", "thread"])) < 3 or next(cycles) < int(number) % 30:
    stopped_loop.run_until_complete(asyncio.sleep(0))

print("exiting", flush=True)
with locker.lock("main"):
    if ending != "return":
        raise {"exit": SystemExit(3), "raise": KeyError, "interrupt": KeyboardInterrupt}[ending]
