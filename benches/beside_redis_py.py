"""The Python package beside redis-py's `Lock`, which takes a batch key by key.

Its argument is a server's URL. It prints a Markdown table.
"""

import asyncio
import itertools
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator

import redis
import redis.asyncio

import batchlock

ROUNDS, ROUND_SECONDS, LEASE = 31, 0.1, 10

Cycle = Callable[[list[str]], None]
AsyncCycle = Callable[[list[str]], Awaitable[None]]
Measure = Callable[[], float]

numbers = itertools.count()


def batches(size: int) -> Iterator[list[str]]:
    """Yields batches of new keys, for one round."""
    deadline = time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < deadline:
        yield [f"key:{next(numbers)}" for _ in range(size)]


def plain_speed(cycle: Cycle, size: int) -> Measure:
    def measure() -> float:
        start, cycles = time.perf_counter(), 0
        for keys in batches(size):
            cycle(keys)
            cycles += 1
        return cycles / (time.perf_counter() - start)

    return measure


def async_speed(cycle: AsyncCycle, size: int, tasks: int) -> Measure:
    async def count_cycles(shared_batches: Iterator[list[str]]) -> int:
        cycles = 0
        for keys in shared_batches:
            await cycle(keys)
            cycles += 1
        return cycles

    async def measure() -> float:
        start, shared_batches = time.perf_counter(), batches(size)
        cycles = await asyncio.gather(*(count_cycles(shared_batches) for _ in range(tasks)))
        return sum(cycles) / (time.perf_counter() - start)

    return lambda: loop.run_until_complete(measure())


def compare(name: str, ours: Measure, theirs: Measure) -> None:
    """A ratio is taken within each round, so that a slow spell falls on both sides."""
    for warm_up in ours, theirs:
        warm_up()
    dice = random.Random(0)
    rounds = [{it: it() for it in dice.sample([ours, theirs], 2)} for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles(speeds[ours] / speeds[theirs] for speeds in rounds)
    medians = (statistics.median(speeds[it] for speeds in rounds) for it in (ours, theirs))
    cells = name, *(f"{it:,.0f}" for it in medians), f"{median:.2f} ({low:.2f} to {high:.2f})"
    print(f"| {' | '.join(cells)} |", flush=True)


def our_cycle(keys: list[str]) -> None:
    with locker.lock(keys):
        pass


async def our_async_cycle(keys: list[str]) -> None:
    async with locker.lock(keys):
        pass


def their_cycle(keys: list[str]) -> None:
    locks = [client.lock(key, timeout=LEASE) for key in keys]
    for lock in locks:
        lock.acquire()
    for lock in locks:
        lock.release()


async def their_async_cycle(keys: list[str]) -> None:
    locks = [async_client.lock(key, timeout=LEASE) for key in keys]
    for lock in locks:
        await lock.acquire()
    for lock in locks:
        await lock.release()


if __name__ == "__main__":
    url, loop = sys.argv[1], asyncio.new_event_loop()
    locker = batchlock.Locker(url, lease=LEASE)
    client, async_client = redis.Redis.from_url(url), redis.asyncio.Redis.from_url(url)
    print(f"Python {sys.version.split()[0]}, and redis-py {redis.__version__} with hiredis.\n")
    print("| Callers, keys | Cycles/s | redis-py's | Ratio |\n|---|---|---|---|")
    for size in 1, 10:
        compare(f"1 thread, {size}", plain_speed(our_cycle, size), plain_speed(their_cycle, size))
    for tasks, size in itertools.product((1, 64), (1, 10)):
        ours, theirs = (async_speed(it, size, tasks) for it in (our_async_cycle, their_async_cycle))
        compare(f"{tasks} asyncio {'task' if tasks == 1 else 'tasks'}, {size}", ours, theirs)
    loop.run_until_complete(async_client.aclose())
