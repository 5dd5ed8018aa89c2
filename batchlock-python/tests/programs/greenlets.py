"""Uses locks under gevent. It hangs if any wait blocks the hub."""

import sys

from gevent import monkey

if sys.argv[2] == "patched":
    monkey.patch_all()

import logging
import os
import warnings

import gevent
import redis

import batchlock

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
locker = batchlock.Locker(sys.argv[1], wait=None, lease=3600, response_timeout=3600)
total, logged = 0, []


@locker.locked("total")
def add():
    global total
    before = total
    with locker.lock("total"):
        gevent.sleep(0)
    total = before + 1


def give_up():
    with gevent.Timeout(0.05, False):
        add()


with locker.lock("total"):
    gevent.spawn(give_up).get()
    killed = gevent.spawn(add)
    gevent.sleep(0)
    killed.kill()
    assert (total, locker.stats().waiting) == (0, 0)
    adders = [gevent.spawn(add) for _ in range(1000)]
gevent.joinall(adders, raise_error=True)
assert total == 1000

# Only another greenlet can let this release through.
server = redis.from_url(sys.argv[1].partition("?")[0])
with locker.lock("a"):
    server.client_pause(3_600_000, all=False)
    gevent.spawn_later(0.05, server.client_unpause)

logging.getLogger("batchlock").addFilter(logged.append)
with locker.lock("a", max_hold=0.3, on_lost="finish"):
    while not logged:
        gevent.sleep(0.01)

if (pid := os.fork()) == 0:
    gevent.joinall([gevent.spawn(add) for _ in range(10)], raise_error=True)
    sys.exit()
assert os.waitpid(pid, 0)[1] == 0

# The package leaves nothing behind that keeps the hub running.
gevent.wait()
print("passed")
