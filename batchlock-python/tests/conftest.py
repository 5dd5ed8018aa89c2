import asyncio
import inspect
import os
import random
import subprocess

import pytest

import batchlock
from support import Server, command


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each async test on a loop of its own."""
    if not inspect.iscoroutinefunction(test := pyfuncitem.obj):
        return None
    asyncio.run(test(*(pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters)))
    return True


@pytest.fixture
def start_server(tmp_path_factory):
    servers = []

    def start(*config):
        servers.append(Server(tmp_path_factory.mktemp("redis"), *config))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def locker(server):
    return batchlock.Locker(server.url)


@pytest.fixture
def rival(server):
    """A second locker, which to the first is another process."""
    return batchlock.Locker(server.url)


@pytest.fixture
def spawn():
    """Starts a program, whose input and output are pipes."""
    processes = []

    def start(program, *arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes.append(subprocess.Popen(command(program, *arguments), **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def seed():
    """pytest shows what this prints if the test fails."""
    seed = int(os.environ.get("SEED", random.randrange(1_000_000)))
    print(f"SEED={seed}")
    return seed
