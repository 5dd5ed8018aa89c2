"""A child's locker reconnects, holds nothing, and leaves its parent's locks alone."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import PROGRAMS, run, wait_until

FORKS = ["inside_a_block", "without_hooks", "under_load", "during_first_use", "pool", "unused"]


@pytest.mark.parametrize("case", FORKS)
def test_a_fork(server, case):
    assert run("forking", server.url, case) == "passed\n"
    assert server.locked() == []


@pytest.fixture(params=["sync", "gthread", "gevent"])
def gunicorn(request, server, tmp_path):
    """Its master process and its URL. It logs to the file `log`."""
    with socket.create_server(("127.0.0.1", 0)) as listener, open(tmp_path / "log", "w") as log:
        options = f"-m gunicorn --preload -w 2 -k {request.param} -b fd://{listener.fileno()}"
        master = subprocess.Popen(
            [sys.executable, *options.split(), f"wsgi:make({server.url!r})"],
            cwd=PROGRAMS,
            env={"HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=log,
        )
        yield master, f"http://127.0.0.1:{listener.getsockname()[1]}"
    master.terminate()
    master.wait()


def test_gunicorn_with_preload(server, gunicorn, tmp_path):
    (master, url), pids, log = gunicorn, [], tmp_path / "log"

    def count_workers():
        client = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})
        with client, ThreadPoolExecutor(8) as pool:
            pids.extend(pool.map(lambda _: client.get(url).raise_for_status().text, range(100)))
        return len(set(pids))

    wait_until("both workers have answered", lambda: count_workers() == 2)
    master.send_signal(signal.SIGTTIN)
    wait_until("a worker that was forked later has answered", lambda: count_workers() == 3)
    assert int(server.client.get("total")) == len(pids)

    master.send_signal(signal.SIGTTOU)
    wait_until("a worker has exited", lambda: not all(map(is_running, set(pids))))
    assert server.locked() == ["master"]

    master.terminate()
    assert master.wait() == 0 and "Traceback" not in log.read_text(), log.read_text()
    assert server.locked() == []


def is_running(pid):
    return subprocess.run(["ps", "-p", pid], capture_output=True).returncode == 0
