"""Set-ups, logins, outages and closing."""

import asyncio
import gc
import subprocess

import pytest

from batchlock import Busy, Closed, InvalidInput, Locker, Rejected, Unavailable
from support import aenter, enter, eventually, free_port, in_thread, wait_until


def test_a_memory_locker_excludes_only_its_own_users():
    locker = Locker("memory://")
    with locker.lock("a"):
        pytest.raises(Busy, in_thread(enter, locker.lock("a", wait=0)).result)
        assert enter(Locker("memory://").lock("a", wait=0)) == ["a"]


def test_a_first_try_on_a_new_server_succeeds_with_default_settings(server):
    assert enter(Locker(server.plain_url).lock("a", wait=0)) == ["a"]


def test_it_connects_on_first_use_and_a_request_can_wait_out_an_outage(server):
    server.stop()
    locker = Locker(server.url, response_timeout=0.2)
    pytest.raises(Unavailable, locker.ping)
    pytest.raises(Unavailable, enter, locker.lock("a"))
    patient = in_thread(enter, locker.lock("a", wait=None))
    pytest.raises(Unavailable, locker.ping)
    server.start()
    assert patient.result() == ["a"]


def test_a_hold_outlasts_a_restart(server):
    with Locker(server.plain_url).lock("a") as held:
        server.stop()
        server.start()
        wait_until("the key is restored", lambda: server.locked() == ["a"])
        assert not held.is_lost


def test_a_list_of_urls_is_a_quorum(start_server):
    servers = [start_server() for _ in range(3)]
    locker, rival = (Locker([it.plain_url for it in servers], grace=0) for _ in range(2))
    with locker.lock("a"):
        wait_until("every server has the key", lambda: all(it.locked() for it in servers))
        servers[0].stop()
        pytest.raises(Busy, enter, rival.lock("a", wait=0))
    assert asyncio.run(aenter(rival.lock("a"))) == ["a"]
    pytest.raises(InvalidInput, enter, locker.lock(shared="a")).match("quorum")


def test_min_replicas_grants_nothing_without_a_replica(server):
    locker = Locker(server.url, min_replicas=1, response_timeout=0.3)
    pytest.raises(Unavailable, enter, locker.lock("a")).match("min_replicas")


def test_only_a_locker_that_allows_eviction_goes_on_after_one(server):
    careful = Locker(server.plain_url, wait=0, response_timeout=1)
    server.client.config_set("maxmemory-policy", "allkeys-lru")
    server.client.set("cached", "value")
    server.client.config_set("maxmemory", 1)
    wait_until("a key is evicted", lambda: server.client.info()["evicted_keys"])
    server.client.config_set("maxmemory", 0)
    pytest.raises(Unavailable, enter, careful.lock("a")).match("evicted")
    assert enter(Locker(server.plain_url, allow_eviction=True).lock("a", wait=0)) == ["a"]


def test_the_sentinels_get_a_login_of_their_own(server):
    # Any server can show which login it is given.
    server.client.execute_command("ACL SETUSER watcher on >secret +@all")
    url = server.plain_url.replace("redis://", "redis+sentinel://") + "/name"
    wrong, right = (Locker(url, sentinel_credentials=("watcher", it)) for it in ("wrong", "secret"))
    pytest.raises(Rejected, wrong.ping).match("refused the username or password")
    pytest.raises(Rejected, right.ping).match("has no primary")


def test_a_login_is_used_and_a_wrong_one_is_rejected(server):
    server.client.execute_command("ACL SETUSER app on >secret ~* &* +@all")
    pytest.raises(Rejected, Locker(server.url, credentials=("app", "wrong")).ping)
    with Locker(server.url, credentials=("app", "secret")).lock("a"):
        assert "app" in {client["user"] for client in server.client.client_list()}


def test_tls_checks_both_certificates(start_server, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=locks"
    extensions = "-addext subjectAltName=DNS:locks -addext basicConstraints=CA:FALSE"
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *extensions.split(), *files], check=True, capture_output=True)
    files = ["--tls-key-file", key, "--tls-cert-file", certificate]
    start_server("--tls-port", port, *files, "--tls-ca-cert-file", certificate)

    url, pem = f"rediss://127.0.0.1:{port}", certificate.read_bytes()
    identity = (pem, key.read_text())
    Locker(url, tls_identity=identity, tls_roots=pem, tls_server_name="locks").ping()
    Locker(url, tls_identity=identity, tls_insecure=True).ping()
    pytest.raises(Rejected, Locker(url, tls_identity=identity, tls_roots=pem).ping)
    pytest.raises(Rejected, Locker(url, tls_identity=identity, tls_insecure=False).ping)


def test_close_fails_the_waiters_and_waits_for_the_holders(server, locker):
    with locker.lock("a"):
        waiter = in_thread(enter, locker.lock("a"))
        wait_until("it waits", lambda: locker.stats().waiting)
        closing = in_thread(locker.close)
        pytest.raises(Closed, waiter.result)
        assert enter(locker.lock("b")) == ["b"] and locker.force_release("c") == 0
        assert not closing.done()
    closing.result()
    assert server.locked() == []
    pytest.raises(Closed, enter, locker.lock("a"))
    locker.close()


async def test_a_close_that_would_wait_for_its_own_caller_is_refused(locker):
    async def hold():
        async with locker.lock("a"):
            pytest.raises(InvalidInput, locker.close).match("inside")
            await may_end.wait()

    may_end, holder = asyncio.Event(), asyncio.create_task(hold())
    await eventually("it holds", lambda: locker.stats().held)
    pytest.raises(InvalidInput, locker.close).match("aclose")
    may_end.set()
    await asyncio.gather(locker.aclose(), holder)


async def test_a_plain_close_ends_a_grant_that_its_loop_has_not_seen_yet(server, locker):
    waiter = asyncio.create_task(aenter(locker.lock("a")))
    await asyncio.sleep(0)
    wait_until("Redis grants it", server.locked)
    locker.close()
    assert server.locked() == []
    with pytest.raises(Closed):
        await waiter


def test_a_locker_that_is_closed_before_its_first_use_stays_closed(locker):
    locker.close()
    pytest.raises(Closed, locker.ping)


def test_a_locker_that_is_dropped_disconnects(server):
    enter(Locker(server.url).lock("a"))
    asyncio.run(aenter(Locker(server.url).lock("a")))
    gc.collect()
    wait_until("only this client is left", lambda: len(server.client.client_list()) == 1)
