"""Each kind of request, and each call that takes no lock."""

import asyncio
import os
import pickle
import re
import signal
import time
from datetime import timedelta

import pytest

import batchlock
from batchlock import Busy, InvalidInput, Lost, Permit
from support import PATIENCE, aenter, enter, eventually, in_thread, wait_until


def test_a_batch_is_held_during_its_block_and_free_after_it(server, locker):
    with locker.lock(key for key in ["b", "a", "b", "é *\n"]) as held:
        assert held.keys == server.locked() == ["a", "b", "é *\n"]
        assert not held.is_lost and 0 < held.time_left < 10
    assert held.is_lost and held.time_left == 0 and server.locked() == []


async def test_an_async_block_does_the_same(server, locker):
    async with locker.lock(["b", "a"]) as held:
        assert held.keys == server.locked() == ["a", "b"]
    assert held.is_lost and server.locked() == []


def test_a_str_is_one_key(server, locker):
    with locker.lock("ab", shared="cd"):
        assert server.locked() == ["ab", "cd"]
        assert [holder.mode for holder in locker.holders("cd")] == ["shared"]


def test_an_empty_batch_runs_its_body(locker):
    assert enter(locker.lock([])) == asyncio.run(aenter(locker.lock([]))) == []


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt, SystemExit, asyncio.CancelledError])
async def test_the_keys_are_free_before_the_caller_sees_an_exception(server, locker, error):
    with pytest.raises(error), locker.lock("a"):
        raise error
    assert server.locked() == []
    with pytest.raises(error):
        async with locker.lock("a"):
            raise error
    assert server.locked() == []


def test_a_refused_batch_holds_nothing_and_names_the_holder(server, locker, rival):
    with rival.lock("b", label="import", lease=timedelta(minutes=1)):
        with pytest.raises(Busy, match='"b" is held by "import"') as busy:
            enter(locker.lock(["a", "b"], wait=0))
        assert server.locked() == ["b"]
    # Celery and multiprocessing send exceptions to other processes.
    error = pickle.loads(pickle.dumps(busy.value))
    assert (type(error), error.key) == (Busy, "b")
    assert (error.is_deadlock, error.retry_after) == (False, None)
    assert (error.holder.label, error.holder.pid) == ("import", os.getpid())
    assert 30 < error.holder.ttl <= 60 and abs(error.holder.acquired_at - time.time()) < 30


async def test_threads_and_tasks_are_served_in_order(locker):
    order, waiters = [], []

    def plain(number):
        with locker.lock("a", wait=None):
            order.append(number)

    async def awaited(number):
        async with locker.lock("a"):
            order.append(number)

    async with locker.lock("a"):
        for number in range(20):
            waiter = (
                awaited(number) if number % 2 else asyncio.wrap_future(in_thread(plain, number))
            )
            waiters.append(asyncio.ensure_future(waiter))
            await eventually("it waits", lambda: locker.stats().waiting == len(waiters))
    await asyncio.gather(*waiters)
    assert order == list(range(20))
    assert (locker.stats().granted, locker.stats().held) == (21, 0)


def test_threads_with_loops_of_their_own_lose_no_update(locker, rival):
    total = 0

    async def add(locker):
        nonlocal total
        for _ in range(20):
            async with locker.lock(["a", "b"]):
                before = total
                await asyncio.sleep(0)
                total = before + 1

    async def add_in_tasks(locker):
        await asyncio.gather(*(add(locker) for _ in range(5)))

    for thread in [in_thread(asyncio.run, add_in_tasks(it)) for it in [locker, rival] * 2]:
        thread.result()
    assert total == 400


def test_readers_share_a_key_and_keep_a_writer_out(locker, rival):
    with locker.lock(shared="a"):
        assert enter(rival.lock(shared="a", wait=0)) == ["a"]
        pytest.raises(Busy, enter, rival.lock("a", wait=0))


def test_permits_have_weights(locker, rival):
    with locker.lock(permits=[Permit("gpu", limit=80, weight=50)]):
        assert [(it.mode, it.weight) for it in rival.holders("gpu")] == [("permit", 50)]
        assert enter(rival.lock(permits=Permit("gpu", 80, 30), wait=0)) == ["gpu"]
        pytest.raises(Busy, enter, rival.lock(permits=Permit("gpu", 80, 31), wait=0))


def test_a_rate_is_spent_and_says_when_to_retry(locker):
    tokens = Permit("llm", limit=90_000, per=60, weight=60_000)
    assert enter(locker.lock("chat", permits=[tokens])) == ["chat"]
    with pytest.raises(Busy) as busy:
        enter(locker.lock(permits=[tokens], wait=0))
    assert busy.value.retry_after == pytest.approx(60, abs=PATIENCE)


def test_fences_grow_and_make_a_token(locker):
    with locker.lock("a") as first:
        assert first.fence("b") is None
    with locker.lock("a") as second:
        assert second.fence("a") > first.fence("a")
        assert re.fullmatch(r"[A-Za-z0-9:]+", second.fence_token())
        assert second.fence_token() != first.fence_token()
    assert "batchlock_fence" in batchlock.sql.POSTGRES and "PROCEDURE" in batchlock.sql.MYSQL


def test_lock_any_takes_the_first_free_keys_and_frees_each_when_it_is_done(server, locker, rival):
    with rival.lock("2"), locker.lock_any(["4", "2", "3", "1", "0"], 3) as held:
        assert held.keys == ["1", "3", "4"]
        first, second, unused = held.split()
        assert enter(first) == ["1"] and server.locked() == ["2", "3", "4"]
        assert asyncio.run(aenter(second)) == ["3"] and server.locked() == ["2", "4"]
    assert server.locked() == []
    pytest.raises(Lost, enter, unused)


async def test_a_part_that_has_been_entered_outlasts_its_batch(server, locker):
    async with locker.lock(["a", "b"]) as held:
        part = held.split()[0]
        job = await part.__aenter__()
    assert server.locked() == ["a"] and not job.is_lost
    await part.__aexit__(None, None, None)
    assert server.locked() == []


async def test_a_ticket_hands_keys_over_once(server, locker, rival):
    with locker.lock(["seat:1"], shared="venue") as held:
        ticket = held.detach(60)
        pytest.raises(Lost, held.detach, 60)
    assert server.locked() == ["seat:1", "venue"]
    async with rival.lock(["seat:1"], shared="venue", resume=ticket) as held:
        next_ticket = await held.adetach(timedelta(minutes=1))
        # The end of the hold is no loss, so it does not cancel the rest of the body.
        await rival.aping()
    pytest.raises(Lost, enter, locker.lock(["seat:1"], shared="venue", resume=ticket))
    enter(locker.lock(["seat:1"], shared="venue", resume=next_ticket))
    assert server.locked() == []


async def test_try_set_wins_once_until_its_key_is_freed(locker):
    assert locker.try_set("tick", "web-1", 60) is True
    assert await locker.atry_set("tick", "web-2", 60) is False
    assert [(it.value, it.pid) for it in await locker.aholders(["tick", "x"])] == [("web-1", None)]
    assert await locker.aforce_release(["tick", "x"]) == 1
    assert locker.force_release("tick") == 0


def test_a_kept_key_is_taken_again_without_redis(server):
    locker = batchlock.Locker(server.url, lease=90, keep=30)
    # A server's very first grant has no spare fences, and so is not kept.
    enter(locker.lock("first"))
    enter(locker.lock("a"))
    server.process.send_signal(signal.SIGSTOP)
    assert enter(locker.lock("a")) == ["a"]


def test_it_excludes_the_lock_of_redis_py(server):
    locker, theirs = batchlock.Locker(server.url, prefix=""), server.client.lock("a", timeout=60)
    with theirs:
        pytest.raises(Busy, enter, locker.lock("a", wait=0))
        waiter = in_thread(enter, locker.lock("a"))
        wait_until("it waits", lambda: locker.stats().waiting)
    assert waiter.result() == ["a"]
    with locker.lock("a"):
        assert not theirs.acquire(blocking=False)


def test_a_request_is_entered_only_once(server, locker):
    request = locker.lock("a")
    with request as held:
        pytest.raises(InvalidInput, enter, request).match("again for each block")
        assert not held.is_lost
    pytest.raises(InvalidInput, enter, request)
    assert server.locked() == []


def test_the_largest_batch_is_taken(server, locker):
    with locker.lock(map(str, range(10_000))):
        assert len(server.locked()) == 10_000
    assert server.locked() == []


async def test_ten_thousand_tasks_wait_at_once(locker):
    await asyncio.gather(*(aenter(locker.lock(f"{n % 500}")) for n in range(10_000)))
    assert locker.stats().granted == 10_000
