"""An exit does not crash or hang, and frees its keys only once no body can run."""

import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

from support import command, run

ENDINGS = {"return": 0, "exit": 3, "raise": 1, "interrupt": -signal.SIGINT}


def test_200_exits_with_locks_held_and_tasks_waiting(server):
    def exit_once(number):
        ending = list(ENDINGS)[number % len(ENDINGS)]
        arguments = command("exiting", server.url, number, ending)
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (ENDINGS[ending], "exiting\n"), done.stderr[-3000:]
        assert not re.search("batchlock/_|panicked", done.stderr), done.stderr[-3000:]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(exit_once, range(200)))
    # Their leases are an hour long.
    assert server.locked() == []


def test_a_daemon_threads_keys_are_held_while_atexit_handlers_run(server):
    assert run("late_handler", server.url) == "held: True, and can lock: True\n"
    assert server.locked() == []


def test_an_exit_does_not_stop_the_log_in_the_middle_of_an_event():
    assert run("slow_log") == "lost\n"


def test_an_exit_does_not_wait_long_for_a_server_that_is_frozen(server, spawn):
    process = spawn("holder", server.url)
    assert process.stdout.readline() == "holding\n"
    server.process.send_signal(signal.SIGSTOP)
    process.stdin.write("exit\n")
    assert process.wait(timeout=60) == 0
