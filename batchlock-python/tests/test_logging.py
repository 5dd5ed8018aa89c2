"""Events reach the logger `batchlock`."""

import logging
import threading

import pytest

from batchlock import Busy, Lost
from support import aenter, enter, in_thread, wait_until


def events(caplog, name):
    records = [it for it in caplog.records if it.name == "batchlock"]
    return [it for it in records if it.batchlock["event"] == name]


async def test_a_calls_events_are_logged_by_its_own_thread_before_it_returns(locker, caplog):
    enter(locker.lock("quiet"))
    caplog.set_level(logging.DEBUG, "batchlock")
    with locker.lock(["a", "b"], label="%s\x1b[2J"):
        pytest.raises(Busy, in_thread(enter, locker.lock("a", wait=0)).result)
    await aenter(locker.lock("a"))

    first, second = events(caplog, "acquired")
    assert (first.batchlock["label"], first.batchlock["keys"]) == ("%s\x1b[2J", 2)
    assert first.getMessage().startswith(r"lock acquired: event='acquired' label='%s\x1b[2J'")
    assert first.thread == second.thread == threading.get_ident()
    assert events(caplog, "busy")[0].thread != threading.get_ident()


def test_a_long_wait_is_logged_while_it_lasts(locker, rival, caplog):
    with rival.lock("a"):
        waiter = in_thread(enter, locker.lock("a"))
        (record,) = wait_until("it is logged", lambda: events(caplog, "long_wait"))
    assert (record.levelname, record.batchlock["key"], waiter.result()) == ("WARNING", "a", ["a"])


def test_a_loss_is_logged_while_its_body_runs(locker, caplog):
    with pytest.raises(Lost), locker.lock("a", max_hold=0.3, label="slow"):
        wait_until("it is logged", lambda: "label='slow'" in caplog.text)
    assert events(caplog, "lost")[-1].levelname == "WARNING"


def test_a_handler_that_blocks_and_raises_loses_no_lock_and_no_later_event(locker, caplog):
    def obstruct(record):
        if record.batchlock.get("label") == "first":
            is_blocked.set()
            may_go_on.wait()
            raise RuntimeError
        return True

    def lose(label):
        with pytest.raises(Lost), locker.lock(label, max_hold=0.3, label=label) as held:
            wait_until("it is lost", lambda: held.is_lost)

    is_blocked, may_go_on = threading.Event(), threading.Event()
    logger = logging.getLogger("batchlock")
    logger.addFilter(obstruct)
    try:
        with locker.lock("bystander", lease=1):
            lose("first")
            is_blocked.wait()
            for _ in range(4):
                lose("later")
    finally:
        may_go_on.set()
        logger.removeFilter(obstruct)
    wait_until("the rest is logged", lambda: caplog.text.count("label='later'") == 4)
