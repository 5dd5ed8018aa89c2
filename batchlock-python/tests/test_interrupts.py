"""Cancellations and Ctrl-C leak no lock, and the GIL stops nothing."""

import asyncio
import contextlib
import ctypes
import gc
import random
import signal

import pytest

from batchlock import Locker, Permit
from support import aenter, enter, in_thread, run, wait_until


@pytest.mark.parametrize("is_in_memory", [False, True])
async def test_cancellations_at_random_moments_leak_nothing(server, seed, is_in_memory):
    # A lock that leaks is renewed for ever, and so fails the last step.
    locker, dice = Locker("memory://" if is_in_memory else server.url), random.Random(seed)
    inside, stages, kept_alive = set(), set(), []

    async def work(key, stage):
        stage[0] = "acquiring"
        async with locker.lock(key, shared="all", permits=Permit("some", 3)):
            stage[0] = "holding"
            assert key not in inside
            inside.add(key)
            try:
                await aenter(locker.lock([key, f"nested {key}"]))
            finally:
                inside.remove(key)
            stage[0] = "releasing"

    async def cancel_some():
        for _ in range(400):
            task = asyncio.create_task(work(dice.choice("abcdef"), stage := ["new"]))
            for _ in range(int(2 ** dice.uniform(0, 7))):
                await asyncio.sleep(0)
            stages.add(stage[0] if task.cancel() else "done")
            while dice.random() < 0.5:
                await asyncio.sleep(0)
                task.cancel()
            try:
                await task
            except asyncio.CancelledError as error:
                # With its frames alive, no destructor can do the release.
                kept_alive.append(error)

    await asyncio.gather(*(cancel_some() for _ in range(6)))
    # The memory store answers at once, so only a wait for a holder can be cancelled there.
    assert stages >= ({"done"} if is_in_memory else {"acquiring", "holding", "releasing"})
    keys = [*"abcdef", *(f"nested {key}" for key in "abcdef"), "all", "some"]
    await aenter(locker.lock(keys))
    assert (locker.stats().held, locker.stats().waiting, server.locked()) == (0, 0, [])


async def test_a_cancellation_that_meets_an_unseen_grant_releases_it(server, locker):
    task = asyncio.create_task(aenter(request := locker.lock("a")))
    await asyncio.sleep(0)
    wait_until("Redis grants it", server.locked)
    task.cancel()
    await asyncio.wait([task])
    wait_until(f"{request} is released", lambda: server.locked() == [])


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_interrupts_at_random_moments_leak_nothing(server, seed, is_in_memory):
    assert run("interrupted", "memory://" if is_in_memory else server.url, seed) == "no leak\n"


@pytest.mark.parametrize("stage", ["acquiring", "awaiting", "releasing", "closing"])
def test_ctrl_c_ends_a_wait_that_would_last_for_ever(server, rival, spawn, stage):
    with rival.lock("taken"):
        process = spawn("waiting", server.url, stage)
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted, with 0 waiting\n"


def test_a_body_that_holds_the_gil_for_three_leases_keeps_its_lock(server, rival, spawn):
    with Locker(server.url, lease=1).lock("a") as held:
        contender = spawn("contender", server.url)
        assert contender.stdout.readline() == "busy\n"
        ctypes.PyDLL(None).sleep(3)
        contender.stdin.write("stop\n")
        assert contender.stdout.readline() == "always busy\n"
        assert not held.is_lost


def test_a_thread_that_waits_lets_the_others_run(locker):
    with locker.lock("a"):
        waiters = [in_thread(enter, locker.lock("a", wait=None)) for _ in range(200)]
        wait_until("they all wait", lambda: locker.stats().waiting == 200)
    assert [waiter.result() for waiter in waiters] == [["a"]] * 200


def test_the_tasks_of_a_loop_that_is_closed_free_their_keys_when_collected(server, locker):
    async def hold():
        async with locker.lock("a"):
            await asyncio.Future()

    async def start():
        tasks = [asyncio.create_task(hold()) for _ in range(2)]
        while (locker.stats().held, locker.stats().waiting) != (1, len(tasks) - 1):
            await asyncio.sleep(0)

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.run_until_complete(start())
    del loop
    gc.collect()
    assert enter(locker.lock("a")) == ["a"]
