"""Who borrows a block's keys, and who does not."""

import asyncio
import contextlib
import contextvars
import gc

import greenlet
import pytest

from batchlock import Busy, InvalidInput, _native
from support import aenter, enter, eventually, in_thread, wait_until


def is_lent(locker, key):
    try:
        return bool(enter(locker.lock(key, wait=0)))
    except Busy:
        return False


async def test_a_block_borrows_from_all_the_blocks_around_it(server, locker, rival):
    with locker.lock("a") as outer, rival.lock("x"):
        async with locker.lock("b"), locker.lock("c"):
            with locker.lock(["a", "b", "d"], wait=0) as inner:
                assert inner.fence("a") == outer.fence("a")
                assert locker.enclosing("c").keys == ["c"]
                assert locker.enclosing("a").keys == ["a", "b", "d"]
            assert server.locked() == ["a", "b", "c", "x"]
        assert locker.enclosing("b") is locker.enclosing("x") is None
        assert not is_lent(rival, "a")


async def test_a_new_task_or_thread_borrows_nothing(locker):
    async def look():
        return is_lent(locker, "a"), locker.enclosing("a")

    async with locker.lock("a"):
        assert await asyncio.create_task(look()) == (False, None)
        assert await asyncio.to_thread(is_lent, locker, "a") is False
        assert (await look())[0]


def test_a_loop_or_a_thread_with_a_copy_of_the_context_borrows_nothing(locker):
    with locker.lock("a"):
        pytest.raises(Busy, asyncio.run, aenter(locker.lock("a", wait=0)))
        assert not in_thread(contextvars.copy_context().run, is_lent, locker, "a").result()


def test_a_new_greenlet_borrows_nothing_even_if_it_shares_the_context(locker):
    with locker.lock("a"):
        child = greenlet.greenlet(lambda: (enter(locker.lock("b")), is_lent(locker, "a")))
        child.gr_context = greenlet.getcurrent().gr_context
        assert child.switch() == (["b"], False)
        assert is_lent(locker, "a")


def test_a_pools_thread_lends_nothing_to_the_next_request_that_it_serves(server, locker):
    request = locker.lock("a")
    contextvars.copy_context().run(request.__enter__)
    assert not contextvars.copy_context().run(is_lent, locker, "a")
    in_thread(request.__exit__, None, None, None).result()
    assert server.locked() == []


def test_a_part_lends_what_is_around_its_own_block(locker):
    def work(part):
        with locker.lock("worker"), part:
            return [is_lent(locker, key) for key in ["outer", "worker", "a", "b"]]

    with locker.lock("outer"), locker.lock(["a", "b"]) as held:
        a, b = held.split()
        assert in_thread(work, a).result() == [False, True, True, False]
        with b:
            assert is_lent(locker, "outer")


def test_a_reader_cannot_go_on_to_write(locker):
    with locker.lock(shared="a"):
        pytest.raises(InvalidInput, enter, locker.lock("a")).match("enclosing")


def test_a_writer_that_ends_before_its_reader_is_downgraded(locker, rival):
    with contextlib.ExitStack() as stack:
        with locker.lock("a"):
            stack.enter_context(locker.lock(shared="a"))
        assert enter(rival.lock(shared="a", wait=0)) == ["a"]
        pytest.raises(Busy, enter, rival.lock("a", wait=0))


async def test_a_nested_request_waits_and_is_woken(locker, rival):
    async def nest():
        async with locker.lock("a"):
            return await aenter(locker.lock(["a", "b"]))

    async with rival.lock("b"):
        task = asyncio.create_task(nest())
        await eventually("it waits", lambda: locker.stats().held and locker.stats().waiting)
    assert await task == ["a", "b"]


def test_a_deadlock_between_lockers_loses_one_request(server, locker, rival):
    def cross(locker, own, other):
        with locker.lock(own):
            wait_until("both hold", lambda: len(server.locked()) == 2)
            try:
                return bool(enter(locker.lock(other)))
            except Busy as busy:
                return "deadlock" if busy.is_deadlock else busy

    crossing = in_thread(cross, locker, "a", "b"), in_thread(cross, rival, "b", "a")
    assert {future.result() for future in crossing} == {True, "deadlock"}


async def test_a_plain_block_that_would_stop_its_keys_holder_fails_at_once(locker):
    async def hold():
        async with locker.lock("a", shared="r"):
            await may_end.wait()

    may_end, holder = asyncio.Event(), asyncio.create_task(hold())
    await eventually("it holds", lambda: locker.stats().held)
    for request in locker.lock("a"), locker.lock(shared="a"), locker.lock("r", wait=None):
        assert pytest.raises(Busy, enter, request).value.is_deadlock
    assert enter(locker.lock("b", shared="r")) == ["b", "r"]
    may_end.set()
    await holder

    async with locker.lock("a"):
        waiter = asyncio.create_task(aenter(locker.lock("a")))
        await eventually("it waits", lambda: locker.stats().waiting)
        assert enter(locker.lock("a")) == ["a"]
    # The waiter has been granted the key, and has not run since.
    await waiter


def test_keys_that_are_entered_one_by_one_nest_to_any_depth(server, locker):
    with contextlib.ExitStack() as stack:
        for key in range(10_000):
            stack.enter_context(locker.lock(str(key)))
        assert is_lent(locker, "0")
    assert server.locked() == []


def test_hand_over_hand_locking_keeps_no_ended_block_in_its_context(locker):
    def count_links():
        return sum(isinstance(getattr(it, "hold", None), _native.Hold) for it in links())

    def links():
        return (it for it in gc.get_objects() if type(it).__name__ == "_Link")

    before, last = count_links(), contextlib.ExitStack()
    for key in range(200):
        with last:
            last = contextlib.ExitStack()
            last.enter_context(locker.lock(str(key)))
    last.close()
    assert count_links() - before < 10
