"""A caller stays awake only where answers come at once."""

from batchlock import _native
from support import in_thread


def test_a_thread_whose_calls_are_slow_soon_stops_spinning(locker):
    def count_spins():
        spins, slow_call = 0, locker._native.lock(["a"], [], [], {}, None).acquire()
        for _ in range(5000):
            spin = _native.Spin(slow_call)
            spins += spin.step()
            spin.run()
        slow_call.cancel()
        return spins

    with locker.lock("a"):
        assert in_thread(count_spins).result() <= 12
