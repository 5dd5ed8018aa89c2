"""Servers and processes of a test's own, and waits for conditions."""

import asyncio
import contextlib
import os
import random
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

PATIENCE = 30
PROGRAMS = Path(__file__).parent / "programs"


def wait_until(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.002)
    return value


async def eventually(what, condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        await asyncio.sleep(0.002)


def in_thread(function, *args):
    """Starts `function` on a new thread, and returns its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def enter(request):
    """Takes the keys, releases them, and returns them."""
    with request as held:
        return held.keys


async def aenter(request):
    async with request as held:
        return held.keys


def command(program, *arguments):
    return [sys.executable, str(PROGRAMS / f"{program}.py"), *map(str, arguments)]


def run(program, *arguments):
    """Runs a program that must succeed and complain of nothing, and returns its output."""
    done = subprocess.run(command(program, *arguments), capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def free_port():
    """It is below the ports that the system gives to clients, so none takes it from the server."""
    while True:
        port = random.randrange(10_000, 30_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Server:
    """A Redis server on loopback, which saves nothing."""

    def __init__(self, folder, *config):
        self.port, self._folder, self._config = free_port(), folder, config
        self.plain_url = f"redis://127.0.0.1:{self.port}"
        # A locker otherwise waits for half a second on a new server.
        self.url = f"{self.plain_url}?grace=0s"
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0))
        self.start()

    def start(self):
        program = os.environ.get("REDIS_SERVER", "redis-server")
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        arguments = [program, *address, "--save", "", "--logfile", "log", *map(str, self._config)]
        self.process = subprocess.Popen(arguments, cwd=self._folder)
        wait_until("the server answers", self._answers)

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def locked(self):
        """The keys that are locked, without their prefix."""
        names = (name.decode(errors="replace") for name in self.client.keys("lock:*"))
        return sorted(name[5:] for name in names if "\N{REPLACEMENT CHARACTER}" not in name)

    def _answers(self):
        assert self.process.poll() is None, (Path(self._folder) / "log").read_text()
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False
