"""An application whose master process holds one lock, and whose workers contend for another."""

import os
import time

import redis

import batchlock


def make(url):
    locker = batchlock.Locker(url, lease=3600)
    masters_lock = locker.lock("master").__enter__()

    @locker.locked("total")
    def application(environ, start_response):
        assert masters_lock.is_lost and locker.enclosing("master") is None
        with redis.from_url(url.partition("?")[0]) as data:
            total = int(data.get("total") or 0)
            time.sleep(0.001)
            data.set("total", total + 1)
        start_response("200 OK", [])
        return [str(os.getpid()).encode()]

    return application
