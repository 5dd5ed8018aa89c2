"""The chaos run's Python process. It contends with the Rust workers, and records as they do.

Its constants are those of `src/worker.rs`, `src/rings.rs` and `src/rates.rs`.
"""

import asyncio
import contextlib
import logging
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import redis

import batchlock
from batchlock import Permit

LEASE = 0.6
KEYS, CROWDED_KEYS = 40, 6
RING_SIZE, RING_EVERY = 3, 2
RATE = Permit("rate", limit=20, per=0.2)
# The errors with which a request may fail under a fault. Any other ends the run.
REFUSALS = (batchlock.Busy, batchlock.Unavailable, batchlock.Rejected, batchlock.Lost)


def now() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000


@dataclass
class Batch:
    exclusive: list[str]
    shared: list[str] = field(default_factory=list)
    permits: list[Permit] = field(default_factory=list)
    steps: int = 0
    """How many times its holder pauses."""

    def mode_of(self, key: str) -> str:
        if key in self.exclusive:
            return ""
        terms = (f"={it.limit}={it.weight}" for it in self.permits if it.key == key)
        return next(terms, "=shared")


class Grant:
    """One hold's entry in the history. See `src/history.rs`."""

    def __init__(self, history: int, number: int) -> None:
        self._history, self._number = history, number
        self._asked = self._from = self._until = now()
        self._keys: list[str] = []
        self.was_lost = self.was_fenced_off = False

    def begin(self, keys: list[str]) -> None:
        self._from = self._until = now()
        self._keys = keys

    def note_if_valid(self, held: batchlock.Held) -> None:
        """The time is read first, so a freeze in between can only shorten the recorded lease."""
        moment, self.was_lost = now(), held.is_lost
        if not self.was_lost:
            self._until = moment

    def record(self) -> None:
        times = self._number, self._asked, self._from, self._until
        flags = str(self.was_lost).lower(), str(self.was_fenced_off).lower()
        if self._keys:
            os.write(
                self._history, f"{' '.join(map(str, [*times, *flags, *self._keys]))}\n".encode()
            )


class Worker:
    def __init__(self, seed: str, url: str, ledger: str, folder: str, fenced_write: str) -> None:
        self._locker = batchlock.Locker(
            url.split(" "), lease=LEASE, grace=LEASE, wait=3 * LEASE, response_timeout=2 * LEASE
        )
        self._is_quorum, self._dice = " " in url, random.Random(seed)
        self._ledger = redis.Redis.from_url(ledger, socket_timeout=None)
        self._fenced_write = self._ledger.register_script(fenced_write)
        self._history = os.open(Path(folder) / seed, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    async def run(self) -> None:
        threads = [self._take_turns_on_a_thread, self._take_turns_on_a_thread, self._obey]
        for target in threads if self._is_quorum else [*threads, self._try_the_rate]:
            threading.Thread(target=target, daemon=True).start()
        await asyncio.gather(*(self._take_turns() for _ in range(4)), self._lead(), self._rings())

    def _take_turns_on_a_thread(self) -> None:
        while True:
            batch = self._random_batch()
            with self._recording() as grant, self._request(batch) as held:
                for pause in self._hold(batch, held, grant):
                    time.sleep(pause)

    async def _take_turns(self) -> None:
        while True:
            turn = asyncio.create_task(self._take_turn(self._random_batch()))
            if self._dice.randrange(20) == 0:
                await asyncio.sleep(self._dice.uniform(0, 0.005))
                turn.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await turn

    async def _lead(self) -> None:
        """Holds keys nearly all the time, so that every fault meets a long hold."""
        while True:
            batch = Batch([f"leader:{self._dice.randrange(2)}"], steps=60)
            if not self._is_quorum:
                batch.shared, batch.permits = ["council"], [Permit("seats", 2)]
            await self._take_turn(batch)
            await asyncio.sleep(LEASE / 12)

    async def _take_turn(self, batch: Batch) -> None:
        with self._recording() as grant:
            async with self._request(batch) as held:
                for pause in self._hold(batch, held, grant):
                    await asyncio.sleep(pause)

    def _random_batch(self) -> Batch:
        dice = self._dice
        keys = dice.sample(range(KEYS), dice.choice([1, 1, 1, 2, 2, 3, 5]))
        others = [] if self._is_quorum else [key for key in keys if dice.random() < 0.5]
        batch = Batch([str(key) for key in keys if key not in others])
        batch.steps = dice.randrange(20) if dice.randrange(400) == 0 else 0
        for key in {key % CROWDED_KEYS for key in others}:
            if (key % 2 == 0) != (dice.randrange(20) == 0):
                batch.shared.append(str(key))
            else:
                limit = dice.randint(1, 5)
                batch.permits.append(Permit(str(key), limit, dice.randint(1, limit)))
        return batch

    def _request(self, batch: Batch) -> batchlock.Request:
        return self._locker.lock(batch.exclusive, shared=batch.shared, permits=batch.permits)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Grant]:
        grant = Grant(self._history, self._dice.getrandbits(64))
        try:
            yield grant
        except REFUSALS as error:
            grant.was_lost = isinstance(error, batchlock.Lost)
        grant.record()

    def _hold(self, batch: Batch, held: batchlock.Held, grant: Grant) -> Iterator[float]:
        """A block's body. It yields its pauses, since threads and tasks sleep differently."""
        grant.begin([f"{key}={held.fence(key)}{batch.mode_of(key)}" for key in held.keys])
        if held.is_lost:
            return grant.begin([])
        grant.record()
        for _ in range(batch.steps):
            yield LEASE / 12
            grant.note_if_valid(held)
            grant.record()
        # It writes even when lost, as code that does not check would.
        fences = [held.fence(key) or 0 for key in batch.exclusive]
        grant.was_fenced_off = not self._fenced_write(batch.exclusive, fences)
        self._ledger.incr("python")
        grant.note_if_valid(held)

    def _try_the_rate(self) -> None:
        while True:
            with self._recording() as grant, self._locker.lock(permits=RATE, wait=0):
                grant.begin([f"{RATE.key}=0=rate={RATE.weight}"])
            time.sleep(0.02)

    async def _rings(self) -> None:
        while True:
            number = now() // (RING_EVERY * 10**6) + 1
            await asyncio.sleep(number * RING_EVERY - now() / 10**6)
            position = self._ledger.incr(f"ring:{number}") - 1
            with contextlib.suppress(*REFUSALS):
                async with self._locker.lock(f"ring:{number}:{position}"):
                    await asyncio.sleep(LEASE / 6)
                    await self._wait_in_a_ring(number, position)

    async def _wait_in_a_ring(self, number: int, position: int) -> None:
        self._ledger.rpush("rings", f"{number} {position} waits")
        try:
            wanted = f"ring:{number}:{(position + 1) % RING_SIZE}"
            async with self._locker.lock(wanted, wait=10 * LEASE):
                pass
        except batchlock.Busy as busy:
            if busy.is_deadlock:
                self._ledger.rpush("rings", f"{number} {position} victim")

    def _obey(self) -> None:
        """Joins each line-up that it is told to. See `src/line_ups.rs`."""
        for order in sys.stdin:
            _, key, mode = order.split()
            with self._locker.lock(
                [f"{key}:{os.getpid()}", *[key] * (mode == "exclusive")],
                shared=[key] * (mode == "shared"),
                permits=[Permit(key, 2)] * (mode == "permit"),
                wait=None,
            ):
                self._ledger.rpush(key, os.getpid())
            print("done", flush=True)
        # The run has ended without killing this process.
        os._exit(1)


def die_with_the_thread(failure: threading.ExceptHookArgs) -> None:
    threading.__excepthook__(failure)
    os._exit(1)


if __name__ == "__main__":
    threading.excepthook = die_with_the_thread
    logging.getLogger("batchlock").addHandler(logging.NullHandler())
    asyncio.run(Worker(*sys.argv[1:]).run())
