"""A child's locker reconnects, holds nothing, and leaves its parent's locks alone."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support import PROGRAMS, run


@pytest.mark.parametrize(
    "case", ["inside_a_block", "without_hooks", "under_load", "pool", "unused"]
)
def test_a_fork(server, case):
    assert run("forking", server.url, case) == "passed\n"
    assert server.locked() == []


@pytest.mark.parametrize("worker_class", ["sync", "gthread", "gevent"])
def test_gunicorn_with_preload(server, tmp_path, worker_class):
    with socket.create_server(("127.0.0.1", 0)) as listener, open(tmp_path / "log", "w+") as log:
        # Workers are replaced all the time, so the master forks while others lock and exit.
        options = f"--preload -w 3 -k {worker_class} --max-requests 25 -b fd://{listener.fileno()}"
        arguments = [
            sys.executable,
            "-m",
            "gunicorn",
            *options.split(),
            f"wsgi:make({server.url!r})",
        ]
        environment = {"HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        master = subprocess.Popen(
            arguments, cwd=PROGRAMS, env=environment, pass_fds=[listener.fileno()], stderr=log
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            client = httpx.Client(timeout=60, trust_env=False, headers={"Connection": "close"})
            with client, ThreadPoolExecutor(8) as pool:
                answers = list(
                    pool.map(lambda _: client.get(url).raise_for_status().text, range(200))
                )
            assert int(server.client.get("total")) == 200
            assert len(set(answers)) > 3
            assert server.locked() == ["master"]
        finally:
            master.terminate()
            master.wait()
        log.seek(0)
        assert master.returncode == 0 and "Traceback" not in (text := log.read()), text
    assert server.locked() == []
