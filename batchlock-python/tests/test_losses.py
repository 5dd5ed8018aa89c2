"""What a body sees when its lock is lost."""

import asyncio
import signal
import sys

import pytest
import uvloop

from batchlock import Locker, Lost
from support import eventually, wait_until


def test_a_plain_body_runs_on_and_then_its_block_raises(locker, rival):
    with pytest.raises(Lost, match="outcome is unknown") as lost, locker.lock("a", lease=1) as held:
        assert rival.force_release("a") == 1
        has_run_on = wait_until("it notices", lambda: held.is_lost)
    assert has_run_on and lost.value.key == "a"


async def test_a_loss_that_only_the_release_finds_is_raised(server, locker):
    with pytest.raises(Lost), locker.lock("a"):
        server.client.delete("lock:a")
    with pytest.raises(Lost):
        async with locker.lock("a"):
            server.client.delete("lock:a")


async def test_a_loss_replaces_an_error_but_not_an_order_to_stop(server, locker):
    for raised, seen in (KeyError, Lost), (SystemExit, SystemExit):
        with pytest.raises(seen) as plain, locker.lock("a"):
            server.client.delete("lock:a")
            raise raised
        with pytest.raises(seen) as awaited:
            async with locker.lock("a"):
                server.client.delete("lock:a")
                raise raised
        assert all(isinstance(it.value.__context__ or it.value, raised) for it in (plain, awaited))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_an_async_body_is_cancelled_and_its_task_goes_on(server, run):
    async def main():
        with pytest.raises(Lost):
            # With this lease, only a message from the locker can end the body in time.
            async with locker.lock(["a", "b"], lease=3600):
                locker.force_release("a")
                server.client.client_kill_filter(_type="normal")
                await asyncio.Future()
        assert server.locked() == []
        await locker.aping()
        assert sys.version_info < (3, 11) or asyncio.current_task().cancelling() == 0

    locker = Locker(server.url)
    run(main())


async def test_max_hold_and_an_outage_each_cancel_a_body(server, locker):
    with pytest.raises(Lost, match="max_hold"):
        async with locker.lock("a", max_hold=0.3):
            await asyncio.Future()
    with pytest.raises(Lost, match="not renewed"):
        async with Locker(server.url, response_timeout=0.5).lock("b", lease=1):
            server.stop()
            await asyncio.Future()


async def test_a_body_that_swallows_its_cancellation_still_ends_in_a_loss(locker):
    with pytest.raises(Lost):
        async with locker.lock("a", max_hold=0.3):
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Future()


async def test_an_inner_block_cannot_swallow_the_loss_of_an_outer_one(locker):
    with pytest.raises(Lost):
        async with locker.lock("a", max_hold=0.3):
            try:
                async with locker.lock("a"):
                    await asyncio.Future()
            except Lost:
                await asyncio.Future()


async def test_the_loss_of_an_inner_block_leaves_the_outer_one_running(locker):
    async with locker.lock("a") as outer:
        with pytest.raises(Lost):
            async with locker.lock(["a", "b"], max_hold=0.3):
                await asyncio.Future()
        await locker.aping()
        assert not outer.is_lost


async def test_a_cancellation_from_outside_is_not_taken_for_a_loss(server, locker):
    async def body():
        async with locker.lock("a"):
            server.client.delete("lock:a")
            asyncio.current_task().cancel()
            await asyncio.Future()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(body())


async def test_finish_lets_a_body_end_and_raises_nothing(server):
    locker = Locker(server.url, on_lost="finish", max_hold=0.3)
    with locker.lock("a") as held:
        wait_until("it is lost", lambda: held.is_lost)
    async with locker.lock("a") as held:
        await eventually("it is lost", lambda: held.is_lost)
        await locker.aping()
    with pytest.raises(Lost):
        async with locker.lock("a", on_lost="cancel"):
            await asyncio.Future()


def test_a_body_that_was_frozen_past_its_lease_takes_no_further_step(server, spawn):
    process = spawn("frozen", server.url)
    assert process.stdout.readline() == "holding\n"
    process.send_signal(signal.SIGSTOP)
    wait_until("every key expires", lambda: server.locked() == [])
    process.send_signal(signal.SIGCONT)
    assert process.stdout.readline() == "0 stale steps\n"
