"""The Python package beside redis-py's `Lock`, which takes a batch key by key.

Its argument is a server's URL. It prints a Markdown table.
"""

import asyncio
import itertools
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from statistics import median, quantiles
from typing import NamedTuple

import redis
import redis.asyncio

import batchlock

ROUNDS, ROUND_SECONDS, LEASE = 31, 0.1, 10

Cycle = Callable[[list[str]], None]
AsyncCycle = Callable[[list[str]], Awaitable[None]]
Round = Callable[[], int]
"""Runs cycles for one round, and returns how many."""

numbers = itertools.count()


class Result(NamedTuple):
    speed: float
    cpu_micros: float
    """This process's processor time for one cycle, on all its threads."""


def batches(size: int) -> Iterator[list[str]]:
    """Yields batches of new keys, for one round."""
    deadline = time.perf_counter() + ROUND_SECONDS
    while time.perf_counter() < deadline:
        yield [f"key:{next(numbers)}" for _ in range(size)]


def plain_round(cycle: Cycle, size: int) -> Round:
    def run() -> int:
        cycles = 0
        for keys in batches(size):
            cycle(keys)
            cycles += 1
        return cycles

    return run


def async_round(cycle: AsyncCycle, size: int, tasks: int) -> Round:
    async def run_task(shared_batches: Iterator[list[str]]) -> int:
        cycles = 0
        for keys in shared_batches:
            await cycle(keys)
            cycles += 1
        return cycles

    async def run() -> int:
        shared_batches = batches(size)
        return sum(await asyncio.gather(*(run_task(shared_batches) for _ in range(tasks))))

    return lambda: loop.run_until_complete(run())


def measure(run: Round) -> Result:
    start, start_cpu = time.perf_counter(), time.process_time()
    cycles = run()
    return Result(
        cycles / (time.perf_counter() - start), 1e6 * (time.process_time() - start_cpu) / cycles
    )


def compare(name: str, ours: Round, theirs: Round) -> None:
    """A ratio is taken within each round, so that a slow spell falls on both sides."""
    for warm_up in ours, theirs:
        warm_up()
    dice = random.Random(0)
    rounds = [{it: measure(it) for it in dice.sample([ours, theirs], 2)} for _ in range(ROUNDS)]
    low, ratio, high = quantiles(it[ours].speed / it[theirs].speed for it in rounds)
    speed = median(it[ours].speed for it in rounds)
    cpu = (f"{median(it[side].cpu_micros for it in rounds):,.0f}" for side in (ours, theirs))
    cells = name, f"{speed:,.0f}", f"{ratio:.2f} ({low:.2f} to {high:.2f})", *cpu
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
    print("| Callers, keys | Cycles/s | Ratio to redis-py | Processor time, µs | redis-py's |")
    print("|---|---|---|---|---|")
    for size in 1, 10:
        compare(f"1 thread, {size}", plain_round(our_cycle, size), plain_round(their_cycle, size))
    for tasks, size in itertools.product((1, 64), (1, 10)):
        ours, theirs = (async_round(it, size, tasks) for it in (our_async_cycle, their_async_cycle))
        compare(f"{tasks} asyncio {'task' if tasks == 1 else 'tasks'}, {size}", ours, theirs)
    loop.run_until_complete(async_client.aclose())
