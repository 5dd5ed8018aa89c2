"""Holds keys in many tasks, and counts the steps that their bodies take after a loss."""

import asyncio
import contextlib
import sys

import batchlock

TASKS = 20
locker = batchlock.Locker(sys.argv[1], lease=1)
stale_steps = []


async def hold(key):
    with contextlib.suppress(batchlock.Lost):
        async with locker.lock(key) as held:
            while True:
                await asyncio.sleep(0.9)
                if held.is_lost:
                    stale_steps.append(key)


async def main():
    tasks = [asyncio.create_task(hold(str(key))) for key in range(TASKS)]
    while locker.stats().held < TASKS:
        await asyncio.sleep(0)
    print("holding", flush=True)
    await asyncio.gather(*tasks)
    print(len(stale_steps), "stale steps")


asyncio.run(main())
